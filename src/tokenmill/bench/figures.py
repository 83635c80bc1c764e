"""Turns a recording into figures, under the keys of `vllm bench serve`'s results."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tokenmill.bench.load import Recording, TimedRequest
from tokenmill.bench.server_metrics import Scrape

METRIC_TITLES = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}

# The client is one thread: past this share of a core, chunks wait to be timed.
_BUSY_CPU_SHARE = 0.75
_LATE_SECONDS = 0.05
_NOTABLE_HIT_RATE = 10  # In percent.


@dataclass(frozen=True)
class FigureOptions:
    metrics: Sequence[str] = ("ttft", "tpot", "itl")
    percentiles: Sequence[float] = (99.0,)
    goodput_limits_ms: Mapping[str, float] = field(default_factory=dict)
    detailed: bool = False
    fixed_lengths: bool = False  # Every reply should be as long as asked.


@dataclass(frozen=True)
class _Measured:
    """One request, in seconds. A failed one has no output and zeros for its latencies."""

    sent_at: float
    input_len: int
    output_len: int = 0
    output_times: Sequence[float] = ()

    @property
    def ttft(self) -> float:
        return self.output_times[0] - self.sent_at if self.output_times else 0.0

    @property
    def e2el(self) -> float:
        return self.output_times[-1] - self.sent_at if self.output_times else 0.0

    @property
    def tpot(self) -> float:
        return time_per_output_token(self.ttft, self.e2el, self.output_len) or 0.0

    @property
    def itls(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.output_times)]


def time_per_output_token(ttft: float, e2el: float, output_len: int) -> float | None:
    return (e2el - ttft) / (output_len - 1) if output_len > 1 else None


def compute_figures(
    recording: Recording, options: FigureOptions, count_tokens: Callable[[str], int]
) -> dict[str, Any]:
    """`count_tokens` measures a reply that came without usage."""
    exchanges, duration = recording.exchanges, recording.duration
    every = [_measure(exchange, count_tokens) for exchange in exchanges]
    good = [request for request in every if request.output_times]
    input_tokens = sum(request.input_len for request in good)
    output_tokens = sum(request.output_len for request in good)
    limits = options.goodput_limits_ms
    causes = Counter(exchange.reply.error for exchange in exchanges if exchange.reply.error)
    figures: dict[str, Any] = {
        "duration": duration,
        "completed": len(good),
        "failed": len(every) - len(good),
        "unfinished": recording.num_unfinished,
        "failure_causes": dict(causes.most_common()),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(good) / duration,
        "request_goodput": _count_within(limits, good) / duration if limits else None,
        "output_throughput": output_tokens / duration,
        "total_token_throughput": (input_tokens + output_tokens) / duration,
        # In a short run, even the busiest second may be a last one that is mostly empty.
        "max_output_tokens_per_s": max(_peak_token_rate(good), output_tokens / duration),
        "max_concurrent_requests": _peak_concurrency(good),
        **_latency_statistics(good, options),
        "client_cpu_time": recording.client_cpu_time,
        "warnings": _warnings(recording, every, options),
        "latencies": [request.e2el for request in every],
        "queue_times": [exchange.queue_time for exchange in exchanges],
    }
    if any(exchange.request.sample.texts for exchange in exchanges):
        num_texts = sum(len(one.request.sample.texts) for one in exchanges if not one.reply.error)
        figures["text_throughput"] = num_texts / duration
    if options.detailed:
        figures |= {
            "request_ids": [exchange.request.id for exchange in exchanges],
            "input_lens": [request.input_len for request in every],
            "output_lens": [request.output_len for request in every],
            "ttfts": [request.ttft for request in every],
            "itls": [request.itls for request in every],
            "start_times": [request.sent_at - recording.started_at for request in every],
            "generated_texts": [exchange.reply.text for exchange in exchanges],
            "errors": [exchange.reply.error or "" for exchange in exchanges],
        }
    return figures


def server_figures(before: Scrape, after: Scrape) -> dict[str, Any]:
    """How much the prefix cache and speculation helped, by the server's own counters."""

    def during(name: str) -> int:
        return int(after.growth(f"vllm:{name}_total", since=before))

    figures: dict[str, Any] = {}
    if (queried := during("prefix_cache_queries")) > 0:
        figures["prefix_cache_hit_rate"] = 100 * during("prefix_cache_hits") / queried
    drafts, drafted = during("spec_decode_num_drafts"), during("spec_decode_num_draft_tokens")
    if drafts > 0 and drafted > 0:
        accepted = during("spec_decode_num_accepted_tokens")
        figures |= {
            "spec_decode_acceptance_rate": 100 * accepted / drafted,
            "spec_decode_acceptance_length": 1 + accepted / drafts,
            "spec_decode_num_drafts": drafts,
            "spec_decode_draft_tokens": drafted,
            "spec_decode_accepted_tokens": accepted,
        }
    return figures


def cache_warnings(hit_rate: float | None) -> list[str]:
    """This is not saved with a result: the report derives it, so that older files get it too."""
    if hit_rate is None or hit_rate < _NOTABLE_HIT_RATE:
        return []
    return [
        f"The prefix cache served {hit_rate:.0f}% of the prompt tokens, which makes the run look "
        "faster. Unless the prompts are meant to share that much, change --seed between runs."
    ]


def _measure(exchange: TimedRequest, count_tokens: Callable[[str], int]) -> _Measured:
    reply = exchange.reply
    input_len = reply.usage.prompt_tokens or exchange.request.sample.prompt_len
    if reply.error:
        return _Measured(reply.sent_at, input_len)
    output_len = reply.usage.completion_tokens or count_tokens(reply.text)
    return _Measured(reply.sent_at, input_len, output_len, reply.output_times)


def _latency_statistics(good: list[_Measured], options: FigureOptions) -> dict[str, float | None]:
    """A statistic of no samples is None: zero would read as very fast."""
    seconds = {
        "ttft": [request.ttft for request in good],
        "tpot": [request.tpot for request in good if request.output_len > 1],
        "itl": [gap for request in good for gap in request.itls],
        "e2el": [request.e2el for request in good],
    }
    statistics = {}
    for metric in options.metrics:
        ms = np.array(seconds[metric]) * 1000
        for name, reduce in (("mean", np.mean), ("median", np.median), ("std", np.std)):
            statistics[f"{name}_{metric}_ms"] = float(reduce(ms)) if ms.size else None
        for percentile in options.percentiles:
            value = float(np.percentile(ms, percentile)) if ms.size else None
            statistics[f"p{percentile:g}_{metric}_ms"] = value
    return statistics


def _count_within(limits_ms: Mapping[str, float], good: list[_Measured]) -> int:
    return sum(
        all(getattr(request, metric) * 1000 <= limit for metric, limit in limits_ms.items())
        for request in good
    )


def _peak_token_rate(good: list[_Measured]) -> float:
    """The busiest whole second. A chunk may hold several tokens, so each gets an equal share."""
    origin = min((request.sent_at for request in good), default=0.0)
    tokens: dict[int, float] = {}
    for request in good:
        share = request.output_len / len(request.output_times)
        for time in request.output_times:
            second = int(time - origin)
            tokens[second] = tokens.get(second, 0.0) + share
    return max(tokens.values(), default=0.0)


def _peak_concurrency(good: list[_Measured]) -> int:
    changes = [(request.sent_at, 1) for request in good]
    changes += [(request.output_times[-1], -1) for request in good]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _warnings(recording: Recording, every: list[_Measured], options: FigureOptions) -> list[str]:
    """Reasons to doubt the figures."""
    warnings = []
    cpu_share = recording.client_cpu_time / recording.duration
    lag = float(np.percentile(recording.client_lags or [0.0], 90))
    if cpu_share > _BUSY_CPU_SHARE:
        warnings.append(
            f"The client is the bottleneck: it used {cpu_share:.0%} of a core. "
            "Split the load over several clients."
        )
    elif lag > _LATE_SECONDS:
        warnings.append(
            f"The client is the bottleneck: it often woke {lag * 1000:.0f} ms late. "
            "Give it a core of its own."
        )
    num_short = sum(
        0 < request.output_len < exchange.request.sample.output_len
        for request, exchange in zip(every, recording.exchanges, strict=True)
    )
    if options.fixed_lengths and num_short:
        warnings.append(
            f"{num_short} replies were shorter than asked: "
            "the server's context is too short, or it does not know ignore_eos."
        )
    if recording.num_unfinished:
        warnings.append(
            f"The run was interrupted. Its {recording.num_unfinished} unfinished requests count "
            "for nothing, so throughput is understated."
        )
    return warnings
