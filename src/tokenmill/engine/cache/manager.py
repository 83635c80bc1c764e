"""One manager over all cache groups: it looks up, reserves, commits, forks and releases."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from tokenmill.engine.cache.blocks import BlockPool, block_digest, root_digest
from tokenmill.engine.cache.full import FullAttention
from tokenmill.engine.cache.group import BlockTable, CacheGroup, Copies
from tokenmill.engine.records import Counters


class HasTokens(Protocol):
    tokens: list[int]


class Lease:
    """What one sequence holds in the cache. Only the manager changes it."""

    __slots__ = ("_block_size", "_owner", "digests", "num_committed", "num_writable", "tables")

    def __init__(self, owner: HasTokens, root: bytes, block_size: int) -> None:
        self.tables: list[BlockTable] = []  # One for each group, while the sequence runs.
        self.num_committed = 0  # Positions that have been offered to the prefix cache.
        self.num_writable = 0  # Below this position, no group needs to be asked for room.
        self.digests = [root]  # Then one for each full block, made when it is first needed.
        self._owner = owner
        self._block_size = block_size

    def digest_of(self, index: int) -> bytes:
        digests, size = self.digests, self._block_size
        while len(digests) <= index + 1:
            start = (len(digests) - 1) * size
            digests.append(block_digest(digests[-1], self._owner.tokens[start : start + size]))
        return digests[index + 1]


class Hit(NamedTuple):
    """A prefix from which every group can resume. It is valid until the next allocation."""

    num_positions: int
    tables: list[BlockTable]


class CacheManager:
    """Without prefix caching, a request finds only the blocks that its own choices hold."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        caches_prefixes: bool,
        counters: Counters,
        kinds: Sequence[type[CacheGroup]] = (FullAttention,),
    ) -> None:
        self.pool = BlockPool(num_blocks, counters, keeps_released=caches_prefixes)
        self._groups = [kind(self.pool, block_size) for kind in kinds]
        self._block_size = block_size
        self._caches_prefixes = caches_prefixes

    def new_lease(self, owner: HasTokens, request_key: int, *keys: str | None) -> Lease:
        """Leases share blocks only if their `keys`, such as a salt and an adapter, are equal."""
        root = root_digest(*keys) if self._caches_prefixes else root_digest(*keys, request_key)
        return Lease(owner, root, self._block_size)

    def lookup(self, lease: Lease, limit: int) -> Hit:
        """The longest prefix of at most `limit` positions. Each group may shorten it in turn."""
        tables: dict[CacheGroup, BlockTable] = {}  # Of the groups that agree on `limit`.
        groups = itertools.cycle(self._groups)
        while len(tables) < len(self._groups):
            group = next(groups)
            found, table = group.lookup(lease.digest_of, limit)
            if found < limit:
                tables.clear()
            limit, tables[group] = found, table
        return Hit(limit, [tables[group] for group in self._groups])

    def would_extend(self, lease: Lease, hit: Hit, limit: int, other: Lease, end: int) -> bool:
        """Whether `other`, on its way to position `end`, is about to make the hit longer."""
        index = hit.num_positions // self._block_size
        return (
            index == other.num_committed // self._block_size
            and (index + 1) * self._block_size <= min(limit, end)
            and lease.digest_of(index) == other.digest_of(index)
        )

    def num_left(self, hit: Hit, end: int, leaving: Iterable[Lease] = ()) -> int:
        """The blocks left if `leaving` were released and a sequence ran from the hit to `end`."""
        holders = self.pool.holders
        released = Counter(itertools.chain.from_iterable(_tables_of(leaving)))
        num_freed = sum(count == holders[block] for block, count in released.items())
        num_taken = 0
        for group, table in zip(self._groups, hit.tables, strict=True):
            num_taken += group.num_needed(table, hit.num_positions, end)
            num_taken += sum(holders[block] == released.get(block, 0) for block in table)
        return self.num_available + num_freed - num_taken

    @property
    def num_available(self) -> int:
        return self.pool.num_available

    def resume(self, lease: Lease, hit: Hit) -> None:
        for table in hit.tables:
            self.pool.hold(table)
        lease.tables = hit.tables
        lease.num_committed = hit.num_positions

    def reserve(self, lease: Lease, start: int, end: int, copies: Copies) -> bool:
        """Makes positions `start` to `end - 1` writable, unless the pool has too few blocks."""
        if end <= lease.num_writable:
            return True
        pairs = list(zip(self._groups, lease.tables, strict=True))
        if sum(group.num_needed(table, start, end) for group, table in pairs) > self.num_available:
            return False
        lease.num_writable = min(group.reserve(table, start, end, copies) for group, table in pairs)
        return True

    def commit(self, lease: Lease, end: int) -> int:
        """Lets others find the positions before `end`. Returns how many are newly cached."""
        start = lease.num_committed
        if end // self._block_size <= start // self._block_size:
            return 0
        lease.num_committed = end
        num_new = min(
            group.commit(table, lease.digest_of, start, end)
            for group, table in zip(self._groups, lease.tables, strict=True)
        )
        return num_new if self._caches_prefixes else 0

    def retract(self, lease: Lease, start: int) -> None:
        """Takes back what was committed from `start` on, because it was never computed."""
        for group, table in zip(self._groups, lease.tables, strict=True):
            group.retract(table, start)

    def fork(self, parent: Lease, child: Lease) -> None:
        """Shares all the parent's blocks. Whoever writes to a shared one copies it first."""
        self.resume(child, Hit(parent.num_committed, [table.copy() for table in parent.tables]))
        child.digests = parent.digests.copy()
        parent.num_writable = 0

    def release(self, lease: Lease) -> None:
        for table in lease.tables:
            self.pool.release(table)
        lease.tables = []
        lease.num_committed = lease.num_writable = 0


def _tables_of(leases: Iterable[Lease]) -> Iterable[BlockTable]:
    return (table for lease in leases for table in lease.tables)
