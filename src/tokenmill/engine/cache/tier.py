"""A slower and larger place for the prefix cache's blocks, such as a disk."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.full import FullAttention
from tokenmill.engine.cache.lease import Lease
from tokenmill.engine.cache.recurrent import Recurrent
from tokenmill.engine.cache.window import SlidingWindow

Group: TypeAlias = FullAttention | Recurrent


class Offer(NamedTuple):
    key: bytes
    block: int
    is_intact: Callable[[], bool]  # Any thread may ask. A copy is good if it is true afterwards.


class BlockStore(Protocol):
    def has(self, key: bytes) -> bool: ...

    def read(self, keys: Sequence[bytes], blocks: Sequence[int]) -> list[bool]:
        """Fills the blocks, and says which of them it could."""

    def offer(self, offers: Sequence[Offer]) -> None:
        """Returns at once. The earlier ones are worth more."""


class Tier:
    def __init__(
        self,
        store: BlockStore,
        pool: BlockPool,
        groups: Sequence[Group],
        block_size: int,
    ) -> None:
        self._store, self._pool, self._groups = store, pool, groups
        self._block_size = block_size

    def save(self, lease: Lease) -> None:
        """Offers what the pool has of a prompt that has been computed."""
        pool, count = self._pool, lease.num_prompt_tokens // self._block_size
        ends = sorted({count, *(mark // self._block_size for mark in lease.marks)} - {0})
        keys = dict.fromkeys(
            key for end in ends if end <= count for _, key in _keys(self._groups, lease, end)
        )
        for group in self._groups:  # With what a window has shed, a prompt may part anywhere.
            if isinstance(group, SlidingWindow):
                keys |= dict.fromkeys(group.all_keys(lease.digest_of, count))
        blocks = ((key, pool.index[key]) for key in keys if key in pool.index)
        self._store.offer([Offer(key, block, pool.watch(block)) for key, block in blocks])

    def restore(self, lease: Lease, limit: int) -> int:
        """Brings in the longest prefix that the pool and the store have between them.

        Returns how far full attention could go, like `Hit.num_seen`.
        """
        full = [group for group in self._groups if type(group) is FullAttention]
        others = [group for group in self._groups if group not in full]
        count = limit // self._block_size
        for group in full:  # They can resume anywhere before a gap, so each is asked once.
            count = self._reach([group], lease, count)
        num_seen = count * self._block_size if full else 0
        while (reach := self._reach(others, lease, count)) < count:
            count = reach
        if count:
            self._read([key for _, key in _keys(self._groups, lease, count)])
        return num_seen

    def _reach(self, groups: Sequence[Group], lease: Lease, count: int) -> int:
        """`count` if the groups can resume there, or else the index of a missing block."""
        for index, key in _keys(groups, lease, count) if count else ():
            if key not in self._pool.index and not self._store.has(key):
                return index
        return count

    def _read(self, keys: list[bytes]) -> None:
        pool = self._pool
        missing = [key for key in keys if key not in pool.index]
        present = [pool.index[key] for key in keys if key in pool.index]
        pool.hold(present)  # Or the missing ones could evict them.
        blocks = [pool.allocate() for _ in range(min(len(missing), pool.num_available))]
        try:
            for key, block, is_read in zip(
                missing, blocks, self._store.read(missing[: len(blocks)], blocks), strict=False
            ):
                if is_read:
                    pool.publish(block, key)
        finally:
            pool.release(present + blocks)


def _keys(groups: Sequence[Group], lease: Lease, count: int) -> Iterator[tuple[int, bytes]]:
    for group in groups:
        yield from group.keys(lease.digest_of, count)
