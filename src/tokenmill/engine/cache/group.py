"""What the cache manager asks of a cache group: a set of layers that keep their state alike."""

import sys
from collections.abc import Iterable, Iterator
from typing import Protocol

from tokenmill.engine.cache.lease import BlockTable, Copies, DigestOf, Find, Lease


class CacheGroup(Protocol):
    """It owns one of each lease's tables. Subclass it to take the defaults."""

    growth: int = 0  # The blocks that a running sequence takes at a time.
    state_blocks: int = 0  # The blocks that a sequence needs for itself, whatever it shares.
    max_chunk_rows: int = sys.maxsize
    # Whether it gives blocks back as a sequence runs, so that others can resume only at marks.
    sheds_blocks: bool = False

    def lookup(self, find: Find, digest_of: DigestOf, limit: int) -> tuple[int, BlockTable]:
        """The last position up to `limit` from which it can resume, and the table for that."""

    def keys(self, digest_of: DigestOf, count: int) -> Iterator[bytes]:
        """Of the blocks that it takes to resume after `count` blocks, in the table's order."""

    def spare_keys(self, digest_of: DigestOf, count: int) -> Iterable[bytes]:
        """Of further blocks among the first `count` that are worth storing."""
        return ()

    def num_needed_to_resume(self, table: BlockTable, start: int, end: int) -> int:
        """How many blocks `reserve` would take from the pool, with a table that `lookup` found."""

    def num_needed(self, lease: Lease, start: int, end: int) -> int:
        """How many blocks `reserve` would take from the pool."""

    def economize(self, lease: Lease) -> None:
        """Lowers `num_needed` at the expense of the prefix cache."""
        return

    def reserve(self, lease: Lease, start: int, end: int, copies: Copies) -> int:
        """Makes positions from `start` toward `end` writable. Returns the first one that is not."""

    def save(self, lease: Lease, positions: Iterable[int]) -> None:
        """Lets it go back to these positions of its next chunk. Each takes `state_blocks`."""
        return

    def snapshot(self, lease: Lease, position: int) -> None:
        """Lets others resume from a saved position, or from the end of the next chunk."""
        return

    def commit(self, lease: Lease, start: int, end: int) -> int | None:
        """Publishes the blocks that these positions complete, and counts the new ones."""
        return None

    def end_chunk(self, lease: Lease, position: int, has_new_block: bool) -> None:
        """Releases what only the latest chunk needed. That chunk counts up to `position`."""
        return

    def retract(self, lease: Lease, start: int) -> None:
        """Unpublishes whatever depends on position `start` or a later one."""
