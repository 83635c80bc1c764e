"""What every API has in common: the request that it asks for, and the events that it spells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenmill.inputs import PromptType
from tokenmill.logprobs import PromptLogprobs, SampleLogprobs
from tokenmill.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.server.errors import ApiError
from tokenmill.text.dialect import Turn
from tokenmill.text.reply.parser import Delta


@dataclass(slots=True)
class Prompt:
    """A prompt as the engine took it."""

    text: str | None
    token_ids: list[int]
    logprobs: PromptLogprobs | None


@dataclass(slots=True)
class Advance:
    """What one choice gained. A reply that is not streamed has exactly one for each choice."""

    index: int  # The prompt's index times n, plus the choice's.
    prompt: Prompt
    is_first: bool
    text: str  # As the model wrote it.
    parts: Sequence[Delta]  # The same, sorted into reasoning, content and calls; chat only.
    token_ids: list[int]
    logprobs: SampleLogprobs | None
    finish_reason: str | None  # stop, length, abort or tool_calls; on a choice's last advance.
    stop_reason: int | str | None


@dataclass(slots=True)
class Tally:
    """Tokens so far. A prompt counts once, whatever n is."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    cache_creation_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int | None = None  # Of finished choices; None if no thought is looked for.


class Writer(Protocol):
    """Spells one job's reply in one API. It may be called on any thread, one call at a time."""

    def whole(self, choices: list[Advance], tally: Tally) -> bytes:
        """The body of a reply that is not streamed."""

    def events(self, advance: Advance, tally: Tally) -> bytes:
        """Server-sent events for one advance."""

    def end(self, tally: Tally) -> bytes:
        """The events that close a stream."""

    def fail(self, error: ApiError) -> bytes:
        """The events that close a stream early."""


@dataclass(frozen=True, kw_only=True)
class Job:
    label: str  # The caller's id. Never a key: two jobs may share it.
    prompts: list[PromptType]
    params: SamplingParams  # Its output kind is DELTA or FINAL_ONLY.
    writer: Writer
    turn: Turn | None = None  # How to parse a chat reply.
    priority: int = 0
    score_only: bool = False  # Generate nothing.
    tokenization: dict[str, Any] = field(default_factory=dict)
    wire_names: Mapping[str, str] = field(default_factory=dict)  # For errors; see `renaming`.

    @property
    def is_streamed(self) -> bool:
        return self.params.output_kind is RequestOutputKind.DELTA
