"""The geometry of the report's charts. The template turns it into SVG."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.bench.report.runs import Run, Span, Spread
from tokenmill.bench.report.scales import Scale

_PANEL_WIDTH, _PANEL_HEIGHT, _TIMELINE_WIDTH = 540, 290, 1120
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 26, 14, 46
_CURVE_POINTS = 201
_MAX_TIMELINE_ROWS = 200
_MAX_TIMELINE_HEIGHT, _MAX_ROW_HEIGHT = 300, 9

_HUES = (260, 50, 160, 350, 215, 305, 95, 25, 130, 282)
_LIGHTEST, _DARKEST = 70, 47


@dataclass(frozen=True)
class Entry:
    """A run with the number and colour that stand for it all over the page."""

    number: int
    colour: str
    run: Run


@dataclass(frozen=True)
class Axes:
    width: float
    height: float
    x: Scale
    y: Scale


@dataclass(frozen=True)
class Point:
    entry: Entry
    throughput: float
    spread: Spread


@dataclass(frozen=True)
class Scatter:
    axes: Axes
    sweeps: list[list[Point]]


@dataclass(frozen=True)
class Distribution:
    axes: Axes
    curves: list[tuple[Entry, str]]  # With the points of an SVG polyline.


@dataclass(frozen=True)
class Timeline:
    entry: Entry
    axes: Axes
    spans: list[Span]
    row_height: float


def number_runs(runs: Sequence[Run]) -> list[list[Entry]]:
    """Groups runs with the same label and model as a sweep, from the lightest load to the heaviest.

    Sweeps are told apart by hue and their runs by shade, unless there is only one.
    """
    groups = defaultdict(list)
    for run in runs:
        groups[run.name, run.model].append(run)
    sweeps, number = [], 0
    for group_index, group in enumerate(groups.values()):
        sweep = []
        for rank, run in enumerate(sorted(group, key=lambda run: run.pressure)):
            shaded = len(groups) > 1 and len(group) > 1
            depth = rank / (len(group) - 1) if shaded else 0.6
            hue = _HUES[(group_index if len(groups) > 1 else rank) % len(_HUES)]
            lightness = _LIGHTEST + depth * (_DARKEST - _LIGHTEST)
            number += 1
            sweep.append(Entry(number, f"oklch({lightness:.0f}% 0.16 {hue})", run))
        sweeps.append(sweep)
    return sweeps


def scatter(sweeps: Sequence[Sequence[Entry]], metric: str) -> Scatter | None:
    """Output throughput against one latency."""
    lines = [
        [
            Point(entry, entry.run.output_throughput, entry.run.spreads[metric])
            for entry in sweep
            if entry.run.output_throughput and metric in entry.run.spreads
        ]
        for sweep in sweeps
    ]
    points = [point for line in lines for point in line]
    if not points:
        return None
    latencies = [ms for p in points for ms in (p.spread.median, p.spread.tail) if ms is not None]
    x = Scale.linear(max(point.throughput for point in points), _LEFT, _PANEL_WIDTH - _RIGHT)
    y = Scale.fitting(latencies, _PANEL_HEIGHT - _BOTTOM, _TOP)
    return Scatter(Axes(_PANEL_WIDTH, _PANEL_HEIGHT, x, y), [line for line in lines if line])


def distribution(entries: Sequence[Entry], metric: str) -> Distribution | None:
    """For each latency, the share of samples that are no slower."""
    samples = [
        (e, np.sort(e.run.samples_ms[metric])) for e in entries if metric in e.run.samples_ms
    ]
    if not samples:
        return None
    # A few gaps of nearly nothing, from chunks that came together, must not stretch the axis.
    extremes = [float(ms) for _, values in samples for ms in np.percentile(values, [5, 100])]
    x = Scale.fitting(extremes, _LEFT, _PANEL_WIDTH - _RIGHT)
    y = Scale([0, 25, 50, 75, 100], _PANEL_HEIGHT - _BOTTOM, _TOP)
    curves = []
    for entry, values in samples:
        corners, share = [], 0.0
        for rank in _spread_evenly(len(values), _CURVE_POINTS):
            below, share = share, 100 * (rank + 1) / len(values)
            corners += [f"{x(values[rank])},{y(below)}", f"{x(values[rank])},{y(share)}"]
        curves.append((entry, " ".join(corners)))
    return Distribution(Axes(_PANEL_WIDTH, _PANEL_HEIGHT, x, y), curves)


def timeline(entry: Entry) -> Timeline | None:
    """One row for each request, in the order sent; of very many, an even selection."""
    spans = sorted(entry.run.spans, key=lambda span: span.start)
    if not spans:
        return None
    shown = [spans[rank] for rank in _spread_evenly(len(spans), _MAX_TIMELINE_ROWS)]
    row_height = min(_MAX_ROW_HEIGHT, _MAX_TIMELINE_HEIGHT / len(shown))
    bottom = _TOP + row_height * len(shown)
    x = Scale.linear(
        max(span.start + span.e2el for span in spans), _RIGHT, _TIMELINE_WIDTH - _RIGHT
    )
    y = Scale([0, len(shown)], _TOP, bottom)
    return Timeline(entry, Axes(_TIMELINE_WIDTH, bottom + _BOTTOM, x, y), shown, row_height)


def _spread_evenly(size: int, most: int) -> list[int]:
    """At most `most` indices into `size` items, the first and the last among them."""
    return [round(index) for index in np.linspace(0, size - 1, min(size, most))]
