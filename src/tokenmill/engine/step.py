"""What a runner receives and returns. The native code reads these records by attribute name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenmill.engine.spans import Span

NOT_FINITE = -1  # The `Drawn.token` of a draw whose logits are not all finite.
NO_BLOCK = -1  # In a block table, behind the window.
WINDOWED_CHUNK_ROWS = 768  # The longest chunk if a group has a window, which must hold it too.


class GroupShape(NamedTuple):
    """Layers that share a block table. Blocks have one size, whichever group holds them."""

    window: int | None = None
    state_blocks: int = 0  # The size of a recurrent state. Only the last group may have one.
    uncut_rows: int = 0  # The longest span that sees both ways, which a chunk must hold whole.

    def most_blocks(self, num_positions: int, block_size: int, max_rows: int) -> int:
        """What a sequence of this length cannot do without."""
        if self.state_blocks:
            return 2 * self.state_blocks  # A step may read one state and write another.
        num_blocks = -(-num_positions // block_size)
        if self.window is None:
            return num_blocks
        chunk_rows = max(min(max_rows, WINDOWED_CHUNK_ROWS), self.uncut_rows)
        chunk_blocks = 1 - (1 - chunk_rows) // block_size
        return min(num_blocks, -(-self.window // block_size) + chunk_blocks)


def pool_width(groups: Sequence[GroupShape]) -> int:
    """The pool's blocks in one block as users count them, which has every KV layer."""
    return max(sum(not group.state_blocks for group in groups), 1)


@dataclass(frozen=True, slots=True)
class Sampling:
    """How logits become a token. docs/reference/sampling.md gives the order of the rules."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # If not 0, all three penalties look at this many last tokens, of prompt and output alike.
    penalty_window: int = 0
    logit_bias: Sequence[tuple[int, float]] = ()
    allowed_token_ids: Sequence[int] | None = None
    num_logprobs: int | None = None  # How many top tokens to report; None reports nothing.
    logprob_token_ids: Sequence[int] | None = None  # Reported instead of the top tokens.
    logprobs_mode: str = "raw_logprobs"  # Or raw_logits, processed_logprobs, processed_logits.
    # Runs of ids, each with its first and one past its last. Like a mask, they come before the
    # logprobs, but for those of `logprob_token_ids`.
    ruled_out: Sequence[tuple[int, int]] = ()
    # If the ids from this one on are together likelier than any other, the others are ruled out.
    timestamps_from: int | None = None
    aligned_positions: int = 0  # How much of the sound `Drawn.vector` covers for each head.


@dataclass(slots=True)
class Draw:
    """Asks for the token that follows `position`, which must lie in the draw's chunk.

    The result depends only on these fields and on the chunk's tokens up to `position`: they
    are the history for penalties, and `seed` with the output index picks the random number.
    Tokens ruled out by `mask` are never drawn. If `allowed_token_ids` or `banned` would leave
    nothing to draw, that rule is skipped.

    A pooling model reads only `position`. A chunk's only draw gets the text's pooled vector.
    """

    position: int
    sampling: Sampling
    seed: int = 0  # 0 to 2**64 - 1.
    banned: Sequence[int] = ()  # From min_tokens and bad_words.
    mask: bytes | None = None  # Token t is allowed if bit t % 8 of byte t // 8 is set.
    given: int | None = None  # Score this token instead of drawing one: prompt logprobs.


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that is ready to run. Its memory is freed with the last reference to it."""

    digest: str  # Adapters of one model with equal digests compute the same.
    weights: object  # The runner's own.


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `end - 1` of one sequence, whose earlier positions are in the cache."""

    tokens: list[int]  # From position 0, at least to `end`; drafted tokens included.
    num_prompt_tokens: int
    start: int
    end: int
    # One for each cache group. Position p lives in block table[p // block_size]. The recurrent
    # group's table lists the blocks that get the state after the chunk.
    tables: Sequence[Sequence[int]]
    draws: Sequence[Draw] = ()  # By ascending position; n choices may share one position.
    adapter: Adapter | None = None
    state_from: Sequence[int] = ()  # Where the state before it is, if not in that table.
    # Blocks that get the state before each of these positions, which ascend from after `start`.
    saves: Sequence[tuple[int, Sequence[int]]] = ()
    pair_start: int | None = None  # Tokens from this position on have the second token type.
    spans: Sequence[tuple[Span, memoryview]] = ()  # Those that it touches, with their encodings.
    rope_shift: int = 0  # The sum of those of the spans that have ended before it.

    # The rest is for a model with a drafting head. Hidden states are rows of fp32.
    kept: bytearray | None = None  # Gets the hidden states of its last positions, if they draw.
    skims: bool = False  # The head may take rougher states of these positions, which cost less.
    hidden: bytes | None = None  # What the head starts from, for each position.
    # The runs of ids that the head scores, if not all: the first of each, and one past its last.
    vocabulary: Sequence[int] = ()


@dataclass(slots=True)
class Step:
    """One forward pass.

    Copies happen first, in order. A chunk may read blocks that an earlier chunk of the same
    step fills.
    """

    chunks: list[Chunk]
    copies: list[tuple[int, int]] = field(default_factory=list)  # Source block, target block.


class Drawn(NamedTuple):
    """The answer to a draw. Without `num_logprobs`, only `token` has meaning."""

    token: int
    logprob: float
    rank: int  # From 1. Ties go to the lower token id.
    top: list[tuple[int, float, int]]  # Token, logprob, rank; best first, or as requested.
    # In fp32: a pooling model's output, whose `token` is 0 or NOT_FINITE, or else the attention
    # that `Sampling.aligned_positions` asks for.
    vector: bytes = b""


class HeadFacts(NamedTuple):
    """Of a drafting head. Costs are in steps of its model for one row."""

    hidden_bytes: int  # Of one hidden state.
    has_layer: bool  # In the cache. Without one, it makes every guess from the same position.
    cost: float  # Of a guess, without the logits that `Chunk.vocabulary` can narrow.
    vocabulary_cost: float  # Of those logits, for all ids.
    row_cost: float  # What a further row of the model reads and writes for itself alone.
    weights_per_byte: float = 1.0  # The more, the less of a row's arithmetic their reading hides.
    digest: str = ""


class Neighbors(Protocol):
    """A runner's view of the other models of the process, with which it takes turns by step."""

    @property
    def waited_seconds(self) -> float:
        """The part of the latest `run` that went to their steps."""

    def steps_of_others(self) -> list[float]:
        """The seconds that the latest step took, for each of them that has work now."""


class Runner(Protocol):
    @property
    def vocab_size(self) -> int:
        """Ids below this are valid inputs, and the only ones that are ever drawn."""

    @property
    def block_size(self) -> int: ...

    @property
    def num_blocks(self) -> int: ...

    @property
    def cache_groups(self) -> Sequence[GroupShape]:
        """With none, each chunk must be a whole text, which alone may exceed `max_rows`."""

    @property
    def max_rows(self) -> int:
        """The most positions in one step, but for a span that cannot be cut."""

    @property
    def free_rows(self) -> int:
        """About how many positions a step computes in the time it takes to read the weights."""

    @property
    def neighbors(self) -> Neighbors: ...

    def run(self, step: Step) -> list[Drawn]:
        """One result per draw, in the order of the chunks and their draws.

        After a MemoryError, running the same chunks again must give the same results, unless
        they write a recurrent state over the one that they read.
        """
