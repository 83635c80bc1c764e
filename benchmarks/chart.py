"""Speed ratios as an SVG bar chart."""

from html import escape

from tokenmill.bench.report.scales import Scale

COLOURS = ["#1f6fb2", "#2a9d78", "#e08a1e", "#8a8f98"]
WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 760, 320, 44, 72, 32


def ratio_chart(title: str, ratios: dict[str, dict[str, float]]) -> str:
    """`ratios` maps each series to its value for each workload."""
    columns = list(next(iter(ratios.values())))
    highest = max(1, *(value for series in ratios.values() for value in series.values()))
    y = Scale.linear(highest, HEIGHT - BOTTOM, TOP)
    slot = (WIDTH - LEFT - 12) / len(columns)
    bar = slot * 0.8 / len(ratios)
    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']

    def text(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>')

    def box(x: float, y: float, width: float, height: float, colour: str) -> None:
        size = f'width="{width:.1f}" height="{height:.1f}"'
        shapes.append(f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>')

    text(LEFT, 22, title, 'font-size="15" font-weight="bold"')
    for level in y.ticks:
        box(LEFT, y(level), WIDTH - LEFT - 12, 1, "#e2e4e8")
        text(LEFT - 18, y(level) + 4, f"{level:g}\N{MULTIPLICATION SIGN}")
    for index, (name, series) in enumerate(ratios.items()):
        box(LEFT + index * 170, 36, 12, 12, COLOURS[index])
        text(LEFT + index * 170 + 17, 46, name, "")
        for place, column in enumerate(columns):
            x, value = LEFT + slot * (place + 0.1) + index * bar, series[column]
            box(x, y(value), bar - 2, y(0) - y(value), COLOURS[index])
            text(x + bar / 2 - 1, y(value) - 5, f"{value:.1f}")
    box(LEFT, y(1), WIDTH - LEFT - 12, 1.5, "#222")
    for place, column in enumerate(columns):
        text(LEFT + slot * (place + 0.5), HEIGHT - 12, column)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#222">\n' + "\n".join(shapes) + "\n</svg>\n"
    )
