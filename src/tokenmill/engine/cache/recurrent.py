"""The cache of layers that fold all earlier positions into one state, which each step overwrites.

A sequence can resume only from a snapshot: a state that was published at the end of a block. No
state is ever copied. To keep one, the next step reads it and writes to other blocks.
"""

import sys
from collections.abc import Iterable, Iterator

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.group import CacheGroup
from tokenmill.engine.cache.lease import BlockTable, Copies, DigestOf, Find, Lease, new_table


class Recurrent(CacheGroup):
    """A group whose table, a lease's last, lists the blocks of one state."""

    sheds_blocks = True

    def __init__(self, pool: BlockPool, block_size: int, index: int, state_blocks: int) -> None:
        self.state_blocks = state_blocks
        self._pool = pool
        self._block_size = block_size
        self._tags = [index.to_bytes(2) + part.to_bytes(4) for part in range(state_blocks)]

    def lookup(self, find: Find, digest_of: DigestOf, limit: int) -> tuple[int, BlockTable]:
        for count in range(limit // self._block_size, 0, -1):
            table = new_table()
            for key in self.keys(digest_of, count):
                if (block := find(key)) is None:
                    break
                table.append(block)
            else:
                return count * self._block_size, table
        return 0, new_table()

    def keys(self, digest_of: DigestOf, count: int) -> Iterator[bytes]:
        return map(digest_of(count - 1).__add__, self._tags)

    def num_needed_to_resume(self, table: BlockTable, start: int, end: int) -> int:
        return self.state_blocks

    def num_needed(self, lease: Lease, start: int, end: int) -> int:
        table = lease.tables[-1]
        if lease.state_from:
            return 0
        is_own = table and not self._is_shared(table) and not self._is_published(table)
        return 0 if is_own and not lease.keeps_state else self.state_blocks

    def economize(self, lease: Lease) -> None:
        """Lets it write over the snapshot that it stands on, unless somebody else holds that."""
        if not (lease.state_from or lease.keeps_state or self._is_shared(lease.tables[-1])):
            self._pool.unpublish(lease.tables[-1])

    def reserve(self, lease: Lease, start: int, end: int, copies: Copies) -> int:
        if self.num_needed(lease, start, end):
            lease.state_from, lease.tables[-1] = lease.tables[-1], self._allocate()
        return sys.maxsize

    def save(self, lease: Lease, positions: Iterable[int]) -> None:
        for position in positions:
            lease.saves.append((position, self._allocate()))

    def snapshot(self, lease: Lease, position: int) -> None:
        self._publish(lease, position)

    def end_chunk(self, lease: Lease, position: int, has_new_block: bool) -> None:
        self._roll_back(lease, position)
        edge = position - position % self._block_size
        is_at_hand = edge == position or edge in dict(lease.saves)
        if has_new_block and is_at_hand and self._pool.keeps_released:
            self._renew_snapshot(lease, edge)
        self._pool.release(lease.state_from)
        for _, table in lease.saves:
            self._pool.release(table)
        lease.state_from, lease.saves = (), []
        if lease.keeps_state:
            lease.num_writable = 0

    def retract(self, lease: Lease, start: int) -> None:
        for table in (lease.tables[-1], *(table for _, table in lease.saves)):
            self._pool.unpublish(table)

    def _publish(self, lease: Lease, position: int) -> bool:
        """Makes a snapshot of the save at this position, or else of its own state."""
        if (table := dict(lease.saves).get(position)) is None:
            table, lease.num_writable = lease.tables[-1], 0
        keys = self.keys(lease.digest_of, position // self._block_size)
        return sum(map(self._pool.publish, table, keys)) > 0

    def _roll_back(self, lease: Lease, position: int) -> None:
        """After a rejected draft, its state becomes the one that was saved at this position."""
        for index, (saved_at, table) in enumerate(lease.saves):
            if saved_at == position:
                lease.saves[index] = (-1, lease.tables[-1])
                lease.tables[-1] = table

    def _renew_snapshot(self, lease: Lease, position: int) -> None:
        """Nobody knows where an answer will end, so each block's snapshot replaces the last."""
        if position in lease.marks or not self._publish(lease, position):
            return
        previous, lease.latest_snapshot = lease.latest_snapshot, position
        if previous and previous != position:
            self._pool.forget(self.keys(lease.digest_of, previous // self._block_size))

    def _allocate(self) -> BlockTable:
        return new_table([self._pool.allocate() for _ in range(self.state_blocks)])

    def _is_shared(self, table: BlockTable) -> bool:
        return max(map(self._pool.holders.__getitem__, table), default=0) > 1

    def _is_published(self, table: BlockTable) -> bool:
        return not self._pool.digests.keys().isdisjoint(table)
