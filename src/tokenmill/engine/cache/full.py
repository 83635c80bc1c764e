"""The cache of layers that attend to every earlier position."""

from collections.abc import Iterator

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.group import CacheGroup
from tokenmill.engine.cache.lease import BlockTable, Copies, DigestOf, Find, Lease, new_table


class FullAttention(CacheGroup):
    """A group in which position p lives in block `table[p // block_size]`."""

    growth = 1

    def __init__(self, pool: BlockPool, block_size: int, index: int) -> None:
        self._pool = pool
        self._block_size = block_size
        self._index = index
        self._tag = index.to_bytes(2)  # Added to each digest: the groups share the pool's index.

    def lookup(self, find: Find, digest_of: DigestOf, limit: int) -> tuple[int, BlockTable]:
        table = self._run_of(find, digest_of, 0, limit // self._block_size)
        return len(table) * self._block_size, table

    def keys(self, digest_of: DigestOf, count: int) -> Iterator[bytes]:
        first = self._first_needed(count * self._block_size)
        return (digest_of(index) + self._tag for index in range(first, count))

    def num_needed_to_resume(self, table: BlockTable, start: int, end: int) -> int:
        return max(self._length(start, end) - len(table), 0)

    def num_needed(self, lease: Lease, start: int, end: int) -> int:
        table = lease.tables[self._index]
        return self.num_needed_to_resume(table, start, end) + self._is_shared(table, start)

    def reserve(self, lease: Lease, start: int, end: int, copies: Copies) -> int:
        table = lease.tables[self._index]
        if self._is_shared(table, start):
            index = start // self._block_size
            shared, table[index] = table[index], self._pool.allocate()
            copies.append((shared, table[index]))
            self._pool.release([shared])
        for _ in range(self._length(start, end) - len(table)):
            table.append(self._pool.allocate())
        return len(table) * self._block_size

    def commit(self, lease: Lease, start: int, end: int) -> int:
        table, publish = lease.tables[self._index], self._pool.publish
        completed = range(start // self._block_size, end // self._block_size)
        return sum(publish(table[each], lease.digest_of(each) + self._tag) for each in completed)

    def retract(self, lease: Lease, start: int) -> None:
        self._pool.unpublish(lease.tables[self._index][start // self._block_size :])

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
