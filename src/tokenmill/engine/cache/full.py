"""The cache of layers that attend to every earlier position."""

from collections.abc import Iterator

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.lease import BlockTable, Copies, DigestOf, Find, new_table


class FullAttention:
    """A group in which position p lives in block `table[p // block_size]`."""

    def __init__(self, pool: BlockPool, block_size: int, tag: bytes) -> None:
        self._pool = pool
        self._block_size = block_size
        self._tag = tag  # Added to each digest, since the groups share the pool's index.

    def lookup(self, find: Find, digest_of: DigestOf, limit: int) -> tuple[int, BlockTable]:
        """The last position up to `limit` from which it can resume, and the table for that."""
        table = self._run_of(find, digest_of, 0, limit // self._block_size)
        return len(table) * self._block_size, table

    def keys(self, digest_of: DigestOf, count: int) -> Iterator[bytes]:
        """Of the blocks that it takes to resume after `count` blocks, in the table's order."""
        first = self._first_needed(count * self._block_size)
        return (digest_of(index) + self._tag for index in range(first, count))

    def num_needed(self, table: BlockTable, start: int, end: int) -> int:
        """How many blocks `reserve` would take from the pool."""
        return max(self._length(start, end) - len(table), 0) + self._is_shared(table, start)

    def reserve(self, table: BlockTable, start: int, end: int, copies: Copies) -> int:
        """Makes positions from `start` toward `end` writable. Returns the first one that is not."""
        if self._is_shared(table, start):
            index = start // self._block_size
            shared, table[index] = table[index], self._pool.allocate()
            copies.append((shared, table[index]))
            self._pool.release([shared])
        for _ in range(self._length(start, end) - len(table)):
            table.append(self._pool.allocate())
        return len(table) * self._block_size

    def commit(self, table: BlockTable, digest_of: DigestOf, start: int, end: int) -> int:
        """Publishes what these positions complete. Returns how many positions are newly cached."""
        size, publish = self._block_size, self._pool.publish
        completed = range(start // size, end // size)
        return size * sum(publish(table[each], digest_of(each) + self._tag) for each in completed)

    def retract(self, table: BlockTable, start: int) -> None:
        """Unpublishes whatever depends on position `start` or a later one."""
        self._pool.unpublish(table[start // self._block_size :])

    def _run_of(self, find: Find, digest_of: DigestOf, first: int, end: int) -> BlockTable:
        """The blocks from index `first` on, up to the first that is missing."""
        table = new_table()
        for index in range(first, end):
            block = find(digest_of(index) + self._tag)
            if block is None:
                break
            table.append(block)
        return table

    def _first_needed(self, position: int) -> int:
        return 0

    def _length(self, start: int, end: int) -> int:
        """How long the table must be for these positions."""
        return -(-end // self._block_size)

    def _is_shared(self, table: BlockTable, position: int) -> bool:
        """After a fork, the block that a position lies in must be copied before it is written."""
        index = position // self._block_size
        return index < len(table) and self._pool.holders[table[index]] > 1
