"""Reads result files, ours and vLLM's, into the one shape that the page shows."""

import math
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from tokenmill.bench.figures import METRIC_TITLES, cache_warnings, time_per_output_token
from tokenmill.bench.results import DATE_FORMAT, FORMAT_VERSION
from tokenmill.utils.json_rows import JsonRow, read_rows

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # The bounds also refuse NaN.
Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]


class _Version(msgspec.Struct):
    format_version: int | None = None  # vLLM's files have none.


class _Setup(msgspec.Struct, kw_only=True):
    label: str | None = None
    model_id: str | None = None
    date: str | None = None
    total_input_tokens: Count | None = None
    total_output_tokens: Count | None = None


class _ServeResult(_Setup):
    completed: Count
    request_throughput: Amount
    output_throughput: Amount | None = None  # vLLM leaves it out for a pooling model.
    failed: Count | None = None
    num_prompts: Count = 0
    total_token_throughput: Amount | None = None
    request_rate: float = math.inf
    max_concurrency: Count | None = None
    ramp_up_start_rps: Amount | None = None
    ramp_up_end_rps: Amount | None = None
    # One entry for each request. Which of these a file has depends on its flags and its age.
    latencies: list[Amount] = []
    start_times: list[Amount] = []
    ttfts: list[Amount] = []
    itls: list[list[Amount]] = []
    output_lens: list[Count] = []
    errors: list[str | None] = []


class _ThroughputResult(_Setup):
    num_requests: Count
    requests_per_second: Amount
    tokens_per_second: Amount
    output_throughput: Amount | None = None


class _LatencyResult(_Setup):
    latencies: list[Amount]
    num_requests: Count = 0


class _Remarks(msgspec.Struct):
    """Read from our files only: in vLLM's, these names can only be a user's metadata."""

    prefix_cache_hit_rate: Amount | None = None
    warnings: list[str] = []
    failure_causes: dict[str, Count] = {}
    metadata: dict[str, str] = {}


@dataclass(frozen=True)
class Spread:
    """In milliseconds."""

    median: float
    tail: float | None = None
    tail_percentile: float = 99


@dataclass(frozen=True)
class Span:
    """One request, in seconds from the first."""

    start: float
    ttft: float
    e2el: float
    error: str | None


@dataclass
class Run:
    label: str | None
    model: str | None
    date: str | None
    file: str = ""  # From the folder that all the files share.
    line: int | None = None  # None if the file has no other run.
    load: str = ""
    lengths: str = ""  # The mean tokens of a request, in words.
    has_twin: bool = False  # Another run has the same name and load.
    hit_rate: float | None = None  # Of the prefix cache, in percent.
    pressure: tuple[float, float] = (math.inf, math.inf)  # Orders the runs of a sweep.
    completed: int = 0
    failed: int = 0
    request_throughput: float | None = None
    output_throughput: float | None = None
    total_throughput: float | None = None
    spreads: dict[str, Spread] = field(default_factory=dict)
    samples_ms: dict[str, list[float]] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failure_causes: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.label or Path(self.model or "").name or self.file

    @property
    def source(self) -> str:
        return self.file if self.line is None else f"{self.file}, line {self.line}"

    @property
    def details(self) -> str:
        """What is shown beside the name."""
        parts = [self.load, self.lengths, self.source if self.has_twin else ""]
        return " · ".join(filter(None, parts))

    def add_samples(self, metric: str, seconds: list[float]) -> None:
        if seconds:
            self.samples_ms[metric] = ms = [1000 * value for value in seconds]
            self.spreads[metric] = Spread(float(np.median(ms)), float(np.percentile(ms, 99)))


def read_runs(*paths: Path) -> list[Run]:
    """One run for each result in the files; `--append-result` leaves several in one."""
    folder = os.path.commonpath([Path(os.path.abspath(path)).parent for path in paths])
    runs = []
    for path in paths:
        in_file = [(row.line, _read_run(row)) for row in read_rows(path)]
        for line, run in in_file:
            run.file = os.path.relpath(path, folder)
            run.line = line if len(in_file) > 1 else None
            runs.append(run)
    looks = Counter((run.name, run.load) for run in runs)
    for run in runs:
        run.has_twin = looks[run.name, run.load] > 1
    return runs


def _read_run(row: JsonRow) -> Run:
    version = row.to(_Version).format_version
    if version is not None and version > FORMAT_VERSION:
        raise row.error(f"format version {version} needs a newer tokenmill")
    if "completed" in row.value:
        run = _serve_run(row)
    elif "requests_per_second" in row.value:
        run = _throughput_run(row)
    elif "avg_latency" in row.value:
        run = _latency_run(row)
    else:
        raise row.error("not a result of bench serve, bench throughput or bench latency")
    if version is not None:
        remarks = row.to(_Remarks)
        run.hit_rate, run.metadata = remarks.prefix_cache_hit_rate, remarks.metadata
        run.warnings = remarks.warnings + cache_warnings(run.hit_rate)
        run.failure_causes = remarks.failure_causes
    return run


def _new_run(setup: _Setup, num_requests: int) -> Run:
    date = setup.date
    with suppress(ValueError):
        date = datetime.strptime(date or "", DATE_FORMAT).strftime("%Y-%m-%d %H:%M")
    run = Run(setup.label, setup.model_id, date)
    if num_requests and setup.total_input_tokens and setup.total_output_tokens:
        totals = (setup.total_input_tokens, setup.total_output_tokens)
        run.lengths = "{:,.0f} in, {:,.0f} out".format(*(total / num_requests for total in totals))
    return run


def _throughput_run(row: JsonRow) -> Run:
    saved = row.to(_ThroughputResult)
    run = _new_run(saved, saved.num_requests)
    run.load, run.completed = "in process, one batch", saved.num_requests
    run.request_throughput, run.total_throughput = (
        saved.requests_per_second,
        saved.tokens_per_second,
    )
    run.output_throughput = saved.output_throughput
    return run


def _latency_run(row: JsonRow) -> Run:
    saved = row.to(_LatencyResult)
    run = _new_run(saved, saved.num_requests)
    run.load, run.completed = "in process, repeated batch", len(saved.latencies)
    run.add_samples("e2el", saved.latencies)
    return run


def _serve_run(row: JsonRow) -> Run:
    saved = row.to(_ServeResult)
    run = _new_run(saved, saved.completed)
    run.load = _describe_load(saved)
    run.pressure = (saved.max_concurrency or math.inf, saved.request_rate)
    run.completed = saved.completed
    run.failed = (
        max(0, saved.num_prompts - saved.completed) if saved.failed is None else saved.failed
    )
    run.request_throughput, run.output_throughput = (
        saved.request_throughput,
        saved.output_throughput,
    )
    run.total_throughput = saved.total_token_throughput
    if saved.completed:  # vLLM saves zeros for a run with no success.
        run.spreads = {m: spread for m in METRIC_TITLES if (spread := _saved_spread(row, m))}
    if saved.ttfts:
        _add_requests(run, saved, row)
    else:
        run.add_samples("e2el", [latency for latency in saved.latencies if latency])
    return run


def _add_requests(run: Run, saved: _ServeResult, row: JsonRow) -> None:
    for name in ("itls", "output_lens", "errors", "start_times"):
        size = len(getattr(saved, name))
        if size != len(saved.ttfts) and (size or name != "start_times"):
            raise row.error(f"{name} has {size} entries, but ttfts has {len(saved.ttfts)}")
    e2els = [ttft + sum(gaps) for ttft, gaps in zip(saved.ttfts, saved.itls, strict=True)]
    good = [i for i, error in enumerate(saved.errors) if saved.ttfts[i] and not error]
    tpots = (time_per_output_token(saved.ttfts[i], e2els[i], saved.output_lens[i]) for i in good)
    run.add_samples("ttft", [saved.ttfts[i] for i in good])
    run.add_samples("tpot", [tpot for tpot in tpots if tpot is not None])
    run.add_samples("itl", [gap for i in good for gap in saved.itls[i]])
    run.add_samples("e2el", [e2els[i] for i in good])

    origin = min(filter(None, saved.start_times), default=0.0)  # vLLM saves a raw clock.
    for start, ttft, e2el, error in zip(
        saved.start_times, saved.ttfts, e2els, saved.errors, strict=False
    ):
        cause = _last_line(error) or (None if ttft else "failed")
        run.spans.append(Span(max(0.0, start - origin), ttft, e2el, cause))
    for cause in filter(None, map(_last_line, saved.errors)):
        run.failure_causes[cause] = run.failure_causes.get(cause, 0) + 1


def _last_line(error: str | None) -> str:
    """vLLM saves a whole traceback."""
    return (error or "").strip().rpartition("\n")[2]


def _saved_spread(row: JsonRow, metric: str) -> Spread | None:
    """The median and the 99th percentile, or the highest that was saved in its place."""
    keys = (re.fullmatch(rf"p(\d+(?:\.\d+)?)_{metric}_ms", key) for key in row.value)
    tails = {float(key[1]): key[0] for key in keys if key and float(key[1]) > 50}
    if not (median := _saved_amount(row, f"median_{metric}_ms")):
        return None
    if not tails:
        return Spread(median)
    percentile = 99 if 99 in tails else max(tails)
    return Spread(median, _saved_amount(row, tails[percentile]), percentile)


def _saved_amount(row: JsonRow, key: str) -> float | None:
    try:
        amount: float | None = msgspec.convert(row.value.get(key), Amount | None, strict=False)
    except msgspec.ValidationError as error:
        raise row.error(f"{key}: {error}") from None
    return amount


def _describe_load(saved: _ServeResult) -> str:
    parts = []
    if saved.ramp_up_start_rps is not None and saved.ramp_up_end_rps is not None:
        parts.append(f"{saved.ramp_up_start_rps:g} to {saved.ramp_up_end_rps:g} req/s")
    elif math.isfinite(saved.request_rate):
        parts.append(f"{saved.request_rate:g} req/s")
    if saved.max_concurrency:
        parts.append(f"{saved.max_concurrency} at a time")
    return ", ".join(parts) or "all at once"
