"""One manager over all cache groups: it looks up, reserves, commits, forks and releases."""

import functools
import itertools
import sys
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.engine.cache.blocks import BlockPool, root_digest
from tokenmill.engine.cache.full import FullAttention
from tokenmill.engine.cache.lease import (
    STORED,
    BlockTable,
    Copies,
    Find,
    HasTokens,
    Lease,
    Restore,
    first_held,
)
from tokenmill.engine.cache.recurrent import Recurrent
from tokenmill.engine.cache.tier import BlockStore, Group, Tier
from tokenmill.engine.cache.window import SlidingWindow
from tokenmill.engine.records import Counters
from tokenmill.engine.step import WINDOWED_CHUNK_ROWS, Runner

# A template may end a prompt with a few tokens that the next turn leaves out, such as "<think>\n".
_UNSURE_TOKENS = 8
_LEAST_MARK_GAIN = 3  # In blocks. A mark for less is not worth its memory.
_BLOCKS_PER_SNAPSHOT_BLOCK = 8  # Along a prompt, snapshots add an eighth to its keys and values.


class Hit(NamedTuple):
    """A prefix from which every group can resume. It is valid until the next allocation."""

    num_positions: int
    tables: list[BlockTable]  # With `STORED` for each block that must be restored.
    num_seen: int  # How far the first group could go: somebody else has had these tokens.


class CacheManager:
    """Without prefix caching, a request finds only the blocks that its own choices hold."""

    def __init__(
        self,
        runner: Runner,
        caches_prefixes: bool,
        counters: Counters,
        store: BlockStore | None = None,
    ) -> None:
        pool = self.pool = BlockPool(runner.num_blocks, counters, keeps_released=caches_prefixes)
        size = self._block_size = runner.block_size
        self._caches_prefixes = caches_prefixes
        self._kv_groups: list[FullAttention] = []
        self._state: Recurrent | None = None
        self._num_leases = 0  # That hold blocks.
        self.max_chunk_rows = runner.max_rows
        for index, shape in enumerate(runner.cache_groups):
            tag = index.to_bytes(2) if index else b""
            if shape.state_blocks:
                self._state = Recurrent(pool, size, tag, shape.state_blocks)
            elif shape.window is None:
                self._kv_groups.append(FullAttention(pool, size, tag))
            else:
                most = shape.most_blocks(sys.maxsize, size, runner.max_rows)
                self._kv_groups.append(SlidingWindow(pool, size, tag, shape.window, most))
                self.max_chunk_rows = min(runner.max_rows, WINDOWED_CHUNK_ROWS)
        self._groups: list[Group] = list(self._kv_groups)
        self._groups += [self._state] if self._state else []
        self.tier = Tier(store, pool, self._groups, size) if store and caches_prefixes else None
        self.growth = len(self._kv_groups)  # The blocks that a sequence takes at a time.
        self.state_blocks = 0 if self._state is None else self._state.state_blocks
        self.must_settle = any(type(group) is not FullAttention for group in self._groups)

    def new_lease(self, owner: HasTokens, request_key: int, *keys: str | None) -> Lease:
        """Leases share blocks only if their `keys`, such as a salt and an adapter, are equal."""
        root = root_digest(*keys) if self._caches_prefixes else root_digest(*keys, request_key)
        return Lease(owner, root, self._block_size)

    def lookup(self, lease: Lease, limit: int) -> Hit:
        """The longest prefix of at most `limit` positions. Each group may shorten it in turn.

        It changes no block and no table, so it cannot spoil a hit that its caller has in hand.
        """
        find: Find = functools.partial(self.tier.find, lease) if self.tier else self.pool.index.get
        tables: dict[object, BlockTable] = {}  # Of the groups that agree on `limit`.
        groups, num_seen = itertools.cycle(self._groups), 0
        while len(tables) < len(self._groups):
            group = next(groups)
            found, table = group.lookup(find, lease.digest_of, limit)
            if found < limit:
                tables.clear()
            limit, tables[group], num_seen = found, table, max(found, num_seen)
        return Hit(limit, [tables[group] for group in self._groups], num_seen)

    def would_extend(self, lease: Lease, hit: Hit, limit: int, other: Lease, end: int) -> bool:
        """Whether `other`, on its way to position `end`, is about to make the hit longer.

        If that takes a snapshot where the two part, `other` gets a mark there.
        """
        size, first = self._block_size, other.num_committed // self._block_size
        ahead = range(first, min(limit, end) // size)  # The blocks that they may yet share.

        def differs(index: int) -> bool:
            return lease.digest_of(index) != other.digest_of(index)

        if self._state is None:
            return bool(ahead) and first == hit.num_positions // size and not differs(first)
        if not (ahead and self._caches_prefixes) or differs(first):
            return False
        parting = (first + bisect_left(ahead, True, key=differs)) * size
        nearest = max((mark for mark in other.marks if first * size < mark <= parting), default=0)
        if parting >= max(nearest, hit.num_positions) + _LEAST_MARK_GAIN * size:
            insort(other.marks, nearest := parting)
        return nearest > hit.num_positions

    def num_left(self, hit: Hit, end: int, leaving: Iterable[Lease] = ()) -> int:
        """The blocks left if `leaving` were released and a sequence ran from the hit to `end`."""
        holders = self.pool.holders
        tables = (table for lease in leaving for table in lease.held())
        released = Counter(itertools.chain.from_iterable(tables))
        num_freed = sum(count == holders[block] for block, count in released.items())
        num_taken = self.state_blocks + self._num_kv_needed(hit.tables, hit.num_positions, end)
        for table in hit.tables:
            blocks = table[first_held(table) :]
            num_taken += sum(b == STORED or holders[b] == released.get(b, 0) for b in blocks)
        return self.num_available + num_freed - num_taken

    @property
    def num_available(self) -> int:
        return self.pool.num_available

    def resume(self, lease: Lease, hit: Hit) -> list[Restore]:
        """Holds the hit's blocks. Those that it returns must be filled before a chunk runs."""
        lease.tables = hit.tables
        for table in lease.held():
            self.pool.hold(filter(STORED.__ne__, table))
        restores = self._place_stored(lease, hit.num_positions // self._block_size)
        lease.num_committed = hit.num_positions
        lease.num_settled = hit.num_positions // self._block_size
        if self.must_settle and self._caches_prefixes:
            lease.marks = self._marks(lease, hit)
        self._num_leases += 1
        return restores

    def restore(self, lease: Lease, restores: list[Restore]) -> bool:
        """Fills the blocks that `resume` returned. False if one of them could not be read."""
        assert self.tier is not None
        are_read = self.tier.store.read(restores)
        if lost := [each for each, is_read in zip(restores, are_read, strict=True) if not is_read]:
            self.give_up_restores(lease, lost)
        return not lost

    def give_up_restores(self, lease: Lease, restores: list[Restore]) -> None:
        """The sequence asks the store no more, or a file that cannot be read would stall it."""
        self.pool.unpublish(block for _, block in restores)
        lease.store_answers = None

    def reserve(self, lease: Lease, start: int, end: int, copies: Copies) -> bool:
        """Makes positions `start` to `end - 1` writable, unless the pool has too few blocks.

        A window takes only what it needs for `max_chunk_rows` of them.
        """
        if end <= lease.num_writable:
            return True
        num_needed = self._num_kv_needed(lease.tables, start, end)
        if (state := self._state) is not None:
            if not self._can_spare(num_needed + state.state_blocks) and not lease.state_from:
                state.give_up_snapshot(lease)
            num_needed += state.num_needed(lease)
        if num_needed > self.num_available:
            return False
        if state is not None:
            state.reserve(lease)
        pairs = zip(self._kv_groups, lease.tables, strict=False)
        ends = [group.reserve(table, start, end, copies) for group, table in pairs]
        lease.num_writable = min(ends, default=sys.maxsize)
        return True

    def reserve_drafts(self, lease: Lease, start: int, end: int, copies: Copies) -> bool:
        """Like `reserve`, if the sequence may have to go back to any position after `start`."""
        num_needed = self.state_blocks * (end - start - 1)
        if not self.reserve(lease, start, end, copies) or num_needed > self.num_available:
            return False
        if self._state is not None:
            self._state.save(lease, range(start + 1, end))
        return True

    def snapshot(self, lease: Lease, start: int, end: int) -> None:
        """Publishes the state at each mark that a prefill chunk will reach, if there is room."""
        if (state := self._state) is None:
            return
        for mark in lease.marks:
            if start < mark < end and self._can_spare(state.state_blocks):
                state.save(lease, [mark])
            elif mark != end:
                continue
            state.publish(lease, mark)

    def commit(self, lease: Lease, end: int) -> int:
        """Lets others find the positions before `end`. Returns how many are newly cached."""
        start = lease.num_committed
        if end // self._block_size <= start // self._block_size:
            return 0
        lease.num_committed = end
        pairs = zip(self._kv_groups, lease.tables, strict=False)
        counts = [group.commit(table, lease.digest_of, start, end) for group, table in pairs]
        return min(counts, default=0) if self._caches_prefixes else 0

    def settle(self, lease: Lease, position: int) -> bool:
        """After its chunk has run and counts up to `position`. False if there was nothing to do."""
        num_blocks = position // self._block_size
        has_crossed, lease.num_settled = num_blocks > lease.num_settled, num_blocks
        if not (has_crossed or lease.state_from or lease.saves or lease.keeps_state):
            return False
        self.commit(lease, position)
        for group, table in zip(self._kv_groups, lease.tables, strict=False):
            if isinstance(group, SlidingWindow):
                group.slide(table, position, lease.marks)
        if (state := self._state) is not None:
            state.roll_back(lease, position)
            edge = num_blocks * self._block_size
            is_at_hand = edge == position or edge in dict(lease.saves)
            if has_crossed and is_at_hand and self._caches_prefixes:
                state.renew_snapshot(lease, edge)
            state.end_step(lease)
        return True

    def retract(self, lease: Lease, start: int) -> None:
        """Takes back what was committed from `start` on, because it was never computed."""
        for group, table in zip(self._kv_groups, lease.tables, strict=False):
            group.retract(table, start)
        if self._state is not None:
            self._state.retract(lease)

    def fork(self, parent: Lease, child: Lease) -> None:
        """Shares all the parent's tables. Whoever writes to a shared block takes another first."""
        self.resume(child, Hit(parent.num_committed, [table[:] for table in parent.tables], 0))
        child.digests, child.marks = parent.digests.copy(), parent.marks
        child.num_settled = parent.num_settled
        parent.num_writable = 0

    def release(self, lease: Lease) -> None:
        # The first group goes last, and so is evicted last: it shows where a mark would pay.
        for table in reversed(list(lease.held())):
            self.pool.release(table)
        self._num_leases -= bool(lease.tables)
        lease.tables, lease.state_from, lease.saves = [], (), []
        lease.num_committed = lease.num_writable = 0
        if lease.store_answers:  # The store may have more by the time that it resumes.
            lease.store_answers = {}

    def _place_stored(self, lease: Lease, count: int) -> list[Restore]:
        """Gives each `STORED` a block. Like a prompt's, it is published before it is filled."""
        restores = []
        for group, table in zip(self._groups, lease.tables, strict=True):
            if STORED in table:
                for index, key in enumerate(group.keys(lease.digest_of, count), first_held(table)):
                    if table[index] == STORED:
                        table[index] = self.pool.allocate()
                        self.pool.publish(table[index], key)
                        restores.append(Restore(key, table[index]))
        return restores

    def _num_kv_needed(self, tables: list[BlockTable], start: int, end: int) -> int:
        pairs = zip(self._kv_groups, tables, strict=False)
        return sum(group.num_needed(table, start, end) for group, table in pairs)

    def _can_spare(self, num_blocks: int) -> bool:
        """Whether every running sequence could still grow without these."""
        return num_blocks + self._num_leases * self.growth <= self.num_available

    def _marks(self, lease: Lease, hit: Hit) -> list[int]:
        """Where it resumed, where it parts from an earlier sequence, and near its prompt's end."""
        size = self._block_size
        last = max(lease.num_prompt_tokens - _UNSURE_TOKENS, 0) // size * size
        marks = {hit.num_positions, last}
        if hit.num_seen >= hit.num_positions + _LEAST_MARK_GAIN * size:
            marks.add(hit.num_seen)
        if interval := self.state_blocks * _BLOCKS_PER_SNAPSHOT_BLOCK * size:
            marks.update(range(interval, last, interval))
        return sorted(marks)
