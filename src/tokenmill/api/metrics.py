"""The engine as Prometheus metrics, under vLLM's names so that dashboards and routers work.

Gauges and counters are read from the engine at each scrape and kept nowhere else, so they cannot
drift from it. Only distributions are accumulated here.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tokenmill.api.base import EngineClient
from tokenmill.engine.records import ChoiceRecord, StepRecord
from tokenmill.outputs import FinishReason

# fmt: off
_FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_TOKEN_BUCKETS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_REQUEST_BUCKETS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
_STEP_BUCKETS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_GAP_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5)

_COUNTERS = (  # Name, field of Counters, meaning.
    ("vllm:prompt_tokens", "prompt_tokens", "Prompt tokens, cached ones included."),
    ("vllm:generation_tokens", "generation_tokens", "Generated tokens."),
    ("vllm:prefix_cache_queries", "prefix_cache_queries", "Tokens looked up in the prefix cache."),
    ("vllm:prefix_cache_hits", "prefix_cache_hits", "Tokens found in the prefix cache."),
    ("vllm:prompt_tokens_cached", "prefix_cache_hits", "Prompt tokens that were not computed."),
    ("vllm:num_preemptions", "preemptions", "Times that a choice gave up its KV blocks."),
    ("vllm:corrupted_requests", "corrupted_requests", "Requests whose logits were not finite."),
    ("vllm:spec_decode_num_drafts", "drafts", "Drafts made."),
    ("vllm:spec_decode_num_draft_tokens", "draft_tokens", "Tokens drafted."),
    ("vllm:spec_decode_num_accepted_tokens", "accepted_draft_tokens", "Drafted tokens kept."),
    ("tokenmill:native_step_seconds", "run_seconds", "Time inside the kernels."),
)


class EngineMetrics:
    """Observes one engine from now on. Every series exists, at zero, from the start."""

    def __init__(self, source: EngineClient, model_name: str) -> None:
        labels = {"model_name": model_name, "engine": "0"}
        self.registry = CollectorRegistry()
        self.registry.register(_Readings(source, labels))
        source.add_observer(_Recorder(self.registry, labels, source.model_config.max_model_len))


class _Readings:
    def __init__(self, source: EngineClient, labels: dict[str, str]) -> None:
        self._source = source
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        stats, ledger, info = self._source.stats(), self._source.ledger(), self._source.info
        for name, value, meaning in (
            ("vllm:num_requests_running", stats.running, "Choices being computed."),
            ("vllm:num_requests_waiting", stats.waiting, "Choices waiting for a slot."),
            ("vllm:kv_cache_usage_perc", stats.kv_cache_usage, "KV cache held, from 0 to 1."),
            ("vllm:gpu_cache_usage_perc", stats.kv_cache_usage, "The older name of the same."),
            ("tokenmill:preparing_requests", stats.preparing, "Being tokenised or compiled."),
            ("tokenmill:live_requests", ledger.requests, "Requests that the engine holds."),
            ("tokenmill:live_sequences", ledger.sequences, "Their unfinished choices."),
            ("tokenmill:held_kv_blocks", ledger.kv_blocks, "KV blocks that they hold."),
            ("tokenmill:cached_kv_blocks", stats.cached_blocks, "KV blocks kept only for reuse."),
        ):
            yield _reading(GaugeMetricFamily, name, meaning, self._labels, value)
        by_reason = GaugeMetricFamily(
            "vllm:num_requests_waiting_by_reason",
            "Waiting for a slot (capacity), or still being prepared (deferred).",
            labels=[*self._labels, "reason"],
        )
        by_reason.add_metric([*self._labels.values(), "capacity"], stats.waiting - stats.preparing)
        by_reason.add_metric([*self._labels.values(), "deferred"], stats.preparing)
        yield by_reason
        for name, field, meaning in _COUNTERS:
            total = getattr(stats.counters, field)
            yield _reading(CounterMetricFamily, name, meaning, self._labels, total)
        cache = {"block_size": str(info.block_size), "num_gpu_blocks": str(info.num_blocks)}
        labels = self._labels | cache
        yield _reading(GaugeMetricFamily, "vllm:cache_config_info", "The KV cache.", labels, 1)


def _reading(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    labels: dict[str, str],
    value: float,
) -> Metric:
    family = kind(name, meaning, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


class _OlderName:
    """Shows a histogram a second time, for dashboards that were made for an earlier vLLM."""

    def __init__(self, histogram: Histogram, name: str) -> None:
        self._histogram = histogram
        self._name = name

    def collect(self) -> Iterator[Metric]:
        for family in self._histogram.collect():
            older = Metric(self._name, f"The older name of {family.name}.", family.type)
            for sample in family.samples:
                name = self._name + sample.name.removeprefix(family.name)
                older.samples.append(sample._replace(name=name))
            yield older


class _Recorder:
    def __init__(self, registry: CollectorRegistry, labels: dict[str, str], context: int) -> None:
        def histogram(name: str, buckets: Sequence[float], meaning: str) -> Histogram:
            family = Histogram(name, meaning, list(labels), registry=registry, buckets=buckets)
            return family.labels(**labels)

        def phase(name: str, meaning: str) -> Histogram:
            return histogram(f"vllm:{name}_seconds", _REQUEST_BUCKETS, meaning)

        def length(name: str, meaning: str) -> Histogram:
            return histogram(f"vllm:request_{name}_tokens", _one_two_five(context), meaning)

        self._step_tokens = histogram(
            "vllm:iteration_tokens_total", _STEP_BUCKETS, "Tokens prefilled or generated in a step."
        )
        self._gap = histogram(
            "tokenmill:step_gap_seconds", _GAP_BUCKETS, "Time between native calls, while busy."
        )
        self._first_token = histogram(
            "vllm:time_to_first_token_seconds", _FIRST_TOKEN_BUCKETS, "Arrival to first token."
        )
        name, meaning = "vllm:inter_token_latency_seconds", "Time between a choice's outputs."
        family = Histogram(name, meaning, list(labels), registry=registry, buckets=_TOKEN_BUCKETS)
        self._inter_token = family.labels(**labels)
        registry.register(_OlderName(family, "vllm:time_per_output_token_seconds"))
        self._per_token = histogram(
            "vllm:request_time_per_output_token_seconds", _TOKEN_BUCKETS, "A choice's mean gap."
        )
        self._whole = phase("e2e_request_latency", "Arrival to end.")
        self._queue = phase("request_queue_time", "Queued to first scheduled.")
        self._prefill = phase("request_prefill_time", "First scheduled to first token.")
        self._decode = phase("request_decode_time", "First token to last.")
        self._inference = phase("request_inference_time", "First scheduled to last token.")
        self._prompt = length("prompt", "Tokens in a choice's prompt.")
        self._generation = length("generation", "Tokens that a choice generated.")
        self._longest = length("max_num_generation", "Tokens in a request's longest choice.")
        self._max_tokens = length("params_max", "A choice's max_tokens.")
        self._n = histogram("vllm:request_params_n", (1, 2, 5, 10, 20), "A request's n.")

        endings = Counter(
            "vllm:request_success",
            "Choices that ended, by reason.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._endings = {
            reason: endings.labels(**labels, finished_reason=reason)
            for reason in get_args(FinishReason)
        }

    def on_step(self, record: StepRecord) -> None:
        self._step_tokens.observe(record.num_tokens)
        if record.gap_seconds is not None:
            self._gap.observe(record.gap_seconds)
        for seconds in record.first_token_latencies:
            self._first_token.observe(seconds)
        for seconds in record.inter_token_latencies:
            self._inter_token.observe(seconds)

    def on_finish(self, record: ChoiceRecord) -> None:
        self._endings[record.finish_reason].inc()
        self._prompt.observe(record.num_prompt_tokens)
        self._generation.observe(record.num_generation_tokens)
        self._max_tokens.observe(record.max_tokens)
        if record.max_num_generation_tokens is not None:
            self._longest.observe(record.max_num_generation_tokens)
            self._n.observe(record.n)

        first, last = record.first_token_time, record.last_token_time
        for histogram, start, end in (
            (self._whole, record.arrival_time, record.finish_time),
            (self._queue, record.queued_time, record.scheduled_time),
            (self._prefill, record.scheduled_time, first),
            (self._decode, first, last),
            (self._inference, record.scheduled_time, last),
        ):
            if start is not None and end is not None:
                histogram.observe(end - start)
        if first is not None and last is not None and record.num_generation_tokens > 1:
            self._per_token.observe((last - first) / (record.num_generation_tokens - 1))


def _one_two_five(most: int) -> list[int]:
    series = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return list(itertools.takewhile(lambda bound: bound <= most, series))
