"""The cache of layers that attend to every earlier position."""

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.group import BlockTable, Copies, DigestOf


class FullAttention:
    """A `CacheGroup` in which position p lives in block `table[p // block_size]`."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool = pool
        self._block_size = block_size

    def lookup(self, digest_of: DigestOf, limit: int) -> tuple[int, BlockTable]:
        table = []
        for index in range(limit // self._block_size):
            block = self._pool.index.get(digest_of(index))
            if block is None:
                break
            table.append(block)
        return len(table) * self._block_size, table

    def num_needed(self, table: BlockTable, start: int, end: int) -> int:
        return max(self._num_blocks(end) - len(table), 0) + self._is_shared(table, start)

    def reserve(self, table: BlockTable, start: int, end: int, copies: Copies) -> int:
        if self._is_shared(table, start):
            index = start // self._block_size
            shared, table[index] = table[index], self._pool.allocate()
            copies.append((shared, table[index]))
            self._pool.release([shared])
        for _ in range(self._num_blocks(end) - len(table)):
            table.append(self._pool.allocate())
        return len(table) * self._block_size

    def commit(self, table: BlockTable, digest_of: DigestOf, start: int, end: int) -> int:
        size = self._block_size
        completed = range(start // size, end // size)
        return size * sum(self._pool.publish(table[index], digest_of(index)) for index in completed)

    def retract(self, table: BlockTable, start: int) -> None:
        self._pool.unpublish(table[start // self._block_size :])

    def _num_blocks(self, num_positions: int) -> int:
        return -(-num_positions // self._block_size)

    def _is_shared(self, table: BlockTable, position: int) -> bool:
        """After a fork, the block that a position lies in must be copied before it is written."""
        index = position // self._block_size
        return index < len(table) and self._pool.holders[table[index]] > 1
