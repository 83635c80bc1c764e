"""Fills the page's template."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files

import jinja2

from tokenmill.bench.report import charts
from tokenmill.bench.report.runs import Run
from tokenmill.version import __version__

_METRIC_NAMES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Gap between chunks",
    "e2el": "Whole request",
}


def render_page(runs: Sequence[Run], title: str) -> str:
    """Everything that came from a file or a flag is escaped, and the page has no script."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(
            lambda name: files(__package__).joinpath(name).read_text("utf-8")
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(amount=_amount, duration=_duration, tick_duration=_tick_duration)
    sweeps = charts.number_runs(runs)
    entries = [entry for sweep in sweeps for entry in sweep]
    return environment.get_template("page.html").render(
        title=title,
        version=__version__,
        metric_names=_METRIC_NAMES,
        entries=entries,
        top_throughput=max(run.output_throughput or 0 for run in runs),
        scatters=_charts_by_metric(partial(charts.scatter, sweeps)),
        distributions=_charts_by_metric(partial(charts.distribution, entries)),
        timelines=list(filter(None, map(charts.timeline, entries))),
    )


def _charts_by_metric(draw: Callable[[str], object]) -> dict[str, object]:
    return {metric: chart for metric in _METRIC_NAMES if (chart := draw(metric))}


def _amount(value: float | None) -> str:
    """Three significant digits, or all of the whole ones."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _duration(ms: float) -> str:
    return f"{_amount(ms / 1000)} s" if ms >= 1000 else f"{_amount(ms)} ms"


def _tick_duration(ms: float) -> str:
    return f"{ms / 1000:g} s" if ms >= 1000 else f"{ms:g} ms" if ms else "0"
