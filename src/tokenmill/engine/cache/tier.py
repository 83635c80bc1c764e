"""A slower and larger place for the prefix cache's blocks, such as a disk."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.full import FullAttention
from tokenmill.engine.cache.lease import Lease
from tokenmill.engine.cache.recurrent import Recurrent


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
        groups: Sequence[FullAttention | Recurrent],
        block_size: int,
    ) -> None:
        self._store, self._pool, self._groups = store, pool, groups
        self._block_size = block_size

    def save(self, lease: Lease) -> None:
        """Offers what the pool has of a prompt that has been computed."""
        pool, count = self._pool, lease.num_prompt_tokens // self._block_size
        ends = sorted({count, *(mark // self._block_size for mark in lease.marks)} - {0})
        keys = dict.fromkeys(
            key for end in ends if end <= count for _, key in self._keys(lease, end)
        )
        blocks = ((key, pool.index[key]) for key in keys if key in pool.index)
        self._store.offer([Offer(key, block, pool.watch(block)) for key, block in blocks])

    def restore(self, lease: Lease, limit: int) -> None:
        """Brings in the longest prefix that the pool and the store have between them."""
        pool, count = self._pool, limit // self._block_size
        while count and (gap := self._first_gap(lease, count)) is not None:
            count = gap
        keys = [key for _, key in self._keys(lease, count)] if count else []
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

    def _keys(self, lease: Lease, count: int) -> Iterator[tuple[int, bytes]]:
        for group in self._groups:
            yield from group.keys(lease.digest_of, count)

    def _first_gap(self, lease: Lease, count: int) -> int | None:
        for index, key in self._keys(lease, count):
            if key not in self._pool.index and not self._store.has(key):
                return index
        return None
