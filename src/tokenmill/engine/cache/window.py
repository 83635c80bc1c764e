"""The cache of layers that attend only to the latest positions."""

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.full import FullAttention
from tokenmill.engine.cache.lease import BlockTable, DigestOf, Find, first_held, new_table
from tokenmill.engine.step import NO_BLOCK


class SlidingWindow(FullAttention):
    """Positions keep their places in the table, which has `NO_BLOCK` behind the window."""

    def __init__(
        self, pool: BlockPool, block_size: int, tag: bytes, window: int, most_blocks: int
    ) -> None:
        super().__init__(pool, block_size, tag)
        self._window_blocks = -(-window // block_size)
        self._most_blocks = most_blocks  # For the window and the longest chunk.

    def lookup(self, find: Find, digest_of: DigestOf, limit: int) -> tuple[int, BlockTable]:
        end = limit // self._block_size
        while True:
            first = self._first_needed(end * self._block_size)
            found = self._run_of(find, digest_of, first, end)
            if first + len(found) == end:
                return end * self._block_size, new_table([NO_BLOCK]) * first + found
            end = first + len(found)  # Any later position needs the block that is missing.

    def all_keys(self, digest_of: DigestOf, count: int) -> list[bytes]:
        """Of the first `count` blocks, also those behind the window."""
        return [digest_of(index) + self._tag for index in range(count)]

    def slide(self, table: BlockTable, position: int, marks: list[int]) -> None:
        """Releases the blocks that no position from this one on can see.

        A long sequence sheds far more of them than it holds. They are the first to be evicted,
        unless a sequence would need them to resume from a mark or from the block after it.
        """
        size = self._block_size
        for index in range(first_held(table), self._first_needed(position)):
            is_wanted = any(self._first_needed(mark) <= index <= mark // size for mark in marks)
            self._pool.release([table[index]], evict_first=not is_wanted)
            table[index] = NO_BLOCK

    def _first_needed(self, position: int) -> int:
        return max(position // self._block_size - self._window_blocks, 0)

    def _length(self, start: int, end: int) -> int:
        return min(super()._length(start, end), self._first_needed(start) + self._most_blocks)
