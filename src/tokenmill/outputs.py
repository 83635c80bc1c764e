"""What a request returns."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from tokenmill.logprobs import PromptLogprobs, SampleLogprobs

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's n choices."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: SampleLogprobs | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The stop string, stop token or secondary EOS.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """`arrival_time` is wall-clock time. The `_ts` fields are monotonic, and 0 until set."""

    arrival_time: float
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float
    num_generation_tokens: int


@dataclass(slots=True)
class RequestOutput:
    request_id: str  # The caller's label, which need not be unique.
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int = 0  # Prompt tokens read from the prefix cache.
    num_cache_creation_tokens: int = 0  # Prompt tokens that this request added to it.
    lora_request: None = None
