"""What `bench serve` prints. Scripts search it for vLLM's labels, so those must not change."""

import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from tokenmill.bench.figures import METRIC_TITLES, FigureOptions

_WIDTH = 50
_MAX_CAUSES = 10

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "text_throughput": "Text throughput (texts/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
    "prefix_cache_hit_rate": "Prefix cache hit rate (%)",
    "client_cpu_time": "Client CPU time (s)",
}
_OF_OUTPUT = ("total_output_tokens", "output_throughput", "max_output_tokens_per_s")
_SPECULATION = {
    "spec_decode_acceptance_rate": "Acceptance rate (%)",
    "spec_decode_acceptance_length": "Acceptance length",
    "spec_decode_num_drafts": "Drafts",
    "spec_decode_draft_tokens": "Draft tokens",
    "spec_decode_accepted_tokens": "Accepted tokens",
}


def printable(text: str) -> str:
    """Escapes whatever in a server's text a terminal would obey or could not show."""
    inert = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "ascii"
    return inert.encode(encoding, "backslashreplace").decode(encoding)


def result_lines(result: Mapping[str, Any], options: FigureOptions) -> Iterator[str]:
    yield " Serving Benchmark Result ".center(_WIDTH, "=")
    hidden = _OF_OUTPUT if "text_throughput" in result else ()
    yield from _numbers(result, {key: _TOTALS[key] for key in _TOTALS if key not in hidden})
    statistics = ["mean", "median", *(f"p{percentile:g}" for percentile in options.percentiles)]
    for metric, title in METRIC_TITLES.items():
        if metric in options.metrics:
            yield title.center(_WIDTH, "-")
            for name in statistics:
                label = f"{name.capitalize()} {metric.upper()} (ms)"
                yield _line(label, result[f"{name}_{metric}_ms"])
    if speculation := list(_numbers(result, _SPECULATION)):
        yield "Speculative Decoding".center(_WIDTH, "-")
        yield from speculation
    if causes := result["failure_causes"]:
        yield "Failures".center(_WIDTH, "-")
        for cause, count in islice(causes.items(), _MAX_CAUSES):
            yield f"{count} x {printable(cause)}"
        if len(causes) > _MAX_CAUSES:
            yield f"and {len(causes) - _MAX_CAUSES} more causes, which a saved result lists"
    yield "=" * _WIDTH


def _numbers(result: Mapping[str, Any], labels: Mapping[str, str]) -> Iterator[str]:
    for key, label in labels.items():
        if isinstance(result.get(key), int | float):
            yield _line(label, result[key])


def _line(label: str, value: float | None) -> str:
    shown = "n/a" if value is None else f"{value:.2f}" if isinstance(value, float) else value
    return f"{label + ':':<40} {shown}"
