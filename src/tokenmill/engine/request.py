"""A request: what was asked, how far it has come, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from tokenmill.engine.encodings import Encoding
from tokenmill.engine.spans import Span, Spans
from tokenmill.engine.step import Adapter, Drawn, Sampling
from tokenmill.engine.token_rules import Bans, TokenRules
from tokenmill.exceptions import GenerationError, VLLMValidationError
from tokenmill.outputs import FinishReason

_GREEDY = Sampling()  # One object, since a step reads each distinct one.


class Detokenizer(Protocol):
    def push(self, token_id: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completed."""

    def finish(self) -> None: ...

    def take(self) -> str: ...


class Guesser(Protocol):
    def extend(self, token_ids: Sequence[int]) -> None:
        """Reads the reply's next tokens."""

    def guess(self, draft: Sequence[int], mask: bytes) -> tuple[int, str, float] | None:
        """A token for after the draft, the kind of guess, and that kind's usual chance."""


class Matcher(Protocol):
    def copy(self) -> Self: ...

    def independent_copy(self) -> Self | None:
        """One whose work counts against no limit of this one's. None if that costs too much."""

    def accept(self, token_id: int) -> bool: ...

    def is_complete(self) -> bool: ...

    def guesser(self, prompt: Sequence[int]) -> Guesser: ...


class Scores(Protocol):
    """A list, or something more compact that the driver brings."""

    def __len__(self) -> int: ...

    def extend(self, scores: list[Drawn], /) -> None: ...


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the model reads. This one value goes from tokenising to the engine."""

    token_ids: Sequence[int]  # An array, so that a long queue is small.
    text: str | None = None  # Only for outputs to repeat.
    pair_start: int | None = None  # As in `Chunk`.
    pooling_start: int = 0  # The tokens before it are a model's own prompt that is not pooled.
    spans: Spans = ()

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """A request that has been checked, so that nothing in it can make a step fail."""

    label: str  # The caller's id. It is never a key.
    prompt: Prompt
    max_tokens: int  # Fits the context. With 0, the prompt is only scored or pooled.
    arrival_time: float = 0.0
    n: int = 1
    priority: int = 0  # Lower goes first.
    sampling: Sampling = _GREEDY
    seed: int | None = None
    prompt_scoring: Sampling | None = None  # Set if the prompt's logprobs are wanted.
    cache_salt: str | None = None
    reads_cache: bool = True
    preamble_ends: Sequence[int] = ()  # Where other prompts are likely to part from this one.
    adapter: Adapter | None = None
    pooled_positions: range | None = None  # Those whose vectors are wanted, from a pooling model.
    wants_encodings: bool = False  # Its spans' encodings are its vectors, and it computes no row.

    min_tokens: int = 0
    bans: Bans | None = None
    rules: TokenRules | None = None
    eos_ids: frozenset[int] = frozenset()  # They end a choice, unless its grammar is incomplete.
    repeats_eos: bool = False  # For `ignore_eos` under a grammar, whose end only EOS may follow.
    main_eos_id: int | None = None  # The one that is reported with no `stop_reason`.
    stop_ids: frozenset[int] = frozenset()
    shows_stop_token: bool = False
    make_detokenizer: Callable[[], Detokenizer] | None = None
    matcher: Matcher | None = None  # At its start; each choice takes a copy.
    # Spells the text that a stop string leaves of an output, so that the matcher can judge it.
    cut_at_stop: Callable[[list[int], str], list[int] | None] = lambda output, _: output
    update_interval: int | None = 1  # Tokens between updates. None sends one, at a choice's end.


@dataclass(slots=True, eq=False, weakref_slot=True)
class Request:
    prepared: PreparedRequest

    key: int = -1  # The engine's own name for it, given when it is added.
    call_key: int = -1  # The key of the first request that was added with it.
    seed: int = 0
    num_started: int = 0  # Choices are made when they are about to run, in order of index.
    num_running: int = 0
    num_ended: int = 0
    prompt_done: bool = False
    unpacked_prompt: list[int] | None = None  # Its choices copy this, and so share the ints.
    prompt_scores: Scores = field(default_factory=list[Drawn])  # From the second token on.
    vectors: list[bytes] = field(default_factory=list)  # Of `pooled_positions`, in fp32.
    encodings: dict[Span, Encoding] = field(default_factory=dict)  # Held until it ends.
    num_cached_tokens: int = 0
    num_cache_creation_tokens: int = 0
    longest_output: int = 0
    slow_mask_seconds: float = 0.0

    queued_time: float = 0.0
    scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None

    @property
    def num_unstarted(self) -> int:
        return self.prepared.n - self.num_started


@dataclass(slots=True)
class ChoiceUpdate:
    """What one choice has gained. The request's prompt fields are settled before the first."""

    request: Request
    index: int
    token_ids: list[int]
    text: str
    scores: Sequence[Drawn]  # One per token, if logprobs are wanted.
    finish_reason: FinishReason | None  # Set on the choice's last update, and only there.
    stop_reason: int | str | None
    # Why the finish reason is "error", unless the grammar failed. Its message is fit for a client.
    error: GenerationError | None = None
    conflict: VLLMValidationError | None = None  # Or this: the request's rules cannot all hold.
