"""What one sequence holds in the cache."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol, TypeAlias

from tokenmill.engine.cache.blocks import block_digest
from tokenmill.engine.step import NO_BLOCK

BlockTable: TypeAlias = "array[int]"  # The native code copies an array whole at each step.
Copies = list[tuple[int, int]]  # Source block, target block.
DigestOf = Callable[[int], bytes]  # Names a sequence's tokens up to the end of its i-th block.
Find = Callable[[bytes], int | None]  # The block that has a key, if any.

STORED = -2  # In a hit's table: a block that only the slower tier has.


class Restore(NamedTuple):
    key: bytes
    block: int


def new_table(blocks: Iterable[int] = ()) -> BlockTable:
    return array("i", blocks)


def first_held(table: BlockTable) -> int:
    """The index of the first block that a window has not left behind."""
    return bisect_right(table, False, key=NO_BLOCK.__ne__)


class HasTokens(Protocol):
    tokens: list[int]


class Lease:
    """Only the manager and its groups change it."""

    __slots__ = (
        "_block_size",
        "_owner",
        "digests",
        "keeps_state",
        "latest_snapshot",
        "marks",
        "num_committed",
        "num_full_blocks",
        "num_prompt_tokens",
        "num_writable",
        "saves",
        "state_from",
        "store_answers",
        "tables",
    )

    def __init__(self, owner: HasTokens, root: bytes, block_size: int) -> None:
        self.tables: list[BlockTable] = []  # One for each group, while the sequence runs.
        self.num_prompt_tokens = len(owner.tokens)
        self.num_committed = 0  # Positions that have been offered to the prefix cache.
        self.num_full_blocks = 0  # As of the end of its latest chunk.
        self.num_writable = 0  # Below this position, no group needs to be asked for room.
        self.digests = [root]  # Then one for each full block, made when it is first needed.
        self.marks: list[int] = []  # Ends of blocks from which others are likely to resume.
        # Which keys the slower tier has, so that each is asked once. None after a read has failed.
        self.store_answers: dict[bytes, bool] | None = {}

        # The rest is for a recurrent state. The first two are those of the next `Chunk`.
        self.state_from: BlockTable | tuple[()] = ()
        self.saves: list[tuple[int, BlockTable]] = []
        self.latest_snapshot = 0  # The position of the one that its next snapshot will replace.
        self.keeps_state = False  # Whether each step must leave the state that it read intact.

        self._owner = owner
        self._block_size = block_size

    def digest_of(self, index: int) -> bytes:
        digests, size = self.digests, self._block_size
        while len(digests) <= index + 1:
            start = (len(digests) - 1) * size
            digests.append(block_digest(digests[-1], self._owner.tokens[start : start + size]))
        return digests[index + 1]

    def held(self) -> Iterator[BlockTable]:
        """All its blocks."""
        for table in self.tables:
            yield table[first_held(table) :]
        if self.state_from:
            yield self.state_from
        for _, table in self.saves:
            yield table
