"""The manager over more than one group. The simulator covers it over full attention."""

from types import SimpleNamespace

from tokenmill.engine.cache.blocks import block_digest
from tokenmill.engine.cache.full import FullAttention
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.records import Counters

SIZE = 4


class Snapshots:
    """Keeps one block of state, and publishes it only at the end of a commit."""

    def __init__(self, pool, block_size):
        self._pool = pool

    def lookup(self, digest_of, limit):
        for index in reversed(range(limit // SIZE)):
            if (block := self._pool.index.get(block_digest(digest_of(index), []))) is not None:
                return (index + 1) * SIZE, [block]
        return 0, []

    def num_needed(self, table, start, end):
        return 1

    def reserve(self, table, start, end, copies):
        block = self._pool.allocate()
        copies += [(previous, block) for previous in table]
        self._pool.release(table)
        table[:] = [block]
        return end

    def commit(self, table, digest_of, start, end):
        digest = block_digest(digest_of(end // SIZE - 1), [])
        return (end - start) * self._pool.publish(table[0], digest)


def make_cache(num_blocks=64):
    return CacheManager(num_blocks, SIZE, True, Counters(), (FullAttention, Snapshots))


def lease_of(cache, tokens):
    return cache.new_lease(SimpleNamespace(tokens=list(tokens)), 0, None)


def compute(cache, tokens, ends):
    lease, start = lease_of(cache, tokens), 0
    cache.resume(lease, cache.lookup(lease, 0))
    for end in ends:
        assert cache.reserve(lease, start, end, [])
        cache.commit(lease, end)
        start = end
    return lease


def test_a_hit_is_the_longest_prefix_from_which_every_group_can_resume():
    cache = make_cache()
    lease = compute(cache, range(24), ends=(8, 20))
    attention = lease.tables[0]
    hit = cache.lookup(lease_of(cache, range(24)), 23)
    assert hit == (20, [attention, lease.tables[1]])
    assert cache.lookup(lease_of(cache, [*range(17), 0, 0, 0, 0]), 20).num_positions == 8

    cache.pool.unpublish([attention[3]])  # The snapshot at 20 is no use without this block.
    hit = cache.lookup(lease_of(cache, range(24)), 23)
    assert (hit.num_positions, hit.tables[0]) == (8, attention[:2])


def test_room_is_reserved_in_every_group_or_in_none():
    cache = make_cache(num_blocks=4)
    lease = compute(cache, range(16), ends=())
    assert cache.num_left(cache.lookup(lease, 0), 16) == -1
    assert not cache.reserve(lease, 0, 16, [])
    assert cache.num_available == 4
    assert cache.reserve(lease, 0, 12, []) and cache.num_available == 0


def test_a_fork_shares_every_group_until_it_writes_and_all_is_released():
    cache = make_cache()
    parent, child, copies = compute(cache, range(8), ends=(6,)), lease_of(cache, range(8)), []
    cache.fork(parent, child)
    assert child.tables == parent.tables and cache.pool.num_held == 3
    assert cache.reserve(child, 6, 7, copies)
    assert copies == [
        (old[-1], new[-1]) for old, new in zip(parent.tables, child.tables, strict=True)
    ]
    cache.release(parent)
    cache.release(child)
    assert cache.pool.num_held == 0
