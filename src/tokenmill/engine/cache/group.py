"""What the manager asks of each kind of cache."""

from collections.abc import Callable
from typing import Protocol

from tokenmill.engine.cache.blocks import BlockPool

BlockTable = list[int]
Copies = list[tuple[int, int]]  # Source block, target block.
DigestOf = Callable[[int], bytes]  # Names a sequence's tokens up to the end of its i-th block.


class CacheGroup(Protocol):
    """Layers that keep their state in the same way. A sequence has a block table for each group.

    A group decides what its table holds. The manager shares and releases whole tables.
    """

    def __init__(self, pool: BlockPool, block_size: int) -> None: ...

    def lookup(self, digest_of: DigestOf, limit: int) -> tuple[int, BlockTable]:
        """The last position up to `limit` from which it can resume, and the table for that."""

    def num_needed(self, table: BlockTable, start: int, end: int) -> int:
        """How many blocks `reserve` would take from the pool."""

    def reserve(self, table: BlockTable, start: int, end: int, copies: Copies) -> int:
        """Makes positions `start` to `end - 1` writable. Returns the first one that is not."""

    def commit(self, table: BlockTable, digest_of: DigestOf, start: int, end: int) -> int:
        """Publishes what these positions complete. Returns how many positions are newly cached."""

    def retract(self, table: BlockTable, start: int) -> None:
        """Unpublishes whatever depends on position `start` or a later one."""
