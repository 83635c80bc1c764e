import tracemalloc

import pytest

from tokenmill.engine.cache.blocks import BlockPool, BlockState, block_digest, root_digest
from tokenmill.engine.records import Counters


def make_pool(num_blocks):
    return BlockPool(num_blocks, Counters())


def cache(pool, *names):
    blocks = [pool.allocate() for _ in names]
    for block, name in zip(blocks, names, strict=True):
        pool.publish(block, name)
    pool.release(blocks)
    return blocks


def test_freed_blocks_are_reused_before_untouched_ones():
    pool = make_pool(1000)
    for _ in range(50):
        pool.release([pool.allocate() for _ in range(3)])
    assert len(pool.states()) == 3


def test_a_huge_pool_costs_nothing_until_it_is_used():
    tracemalloc.start()
    pool = make_pool(10_000_000)
    pool.allocate()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000
    assert pool.num_available == 9_999_999


def test_the_oldest_prefix_is_evicted_first_and_from_its_end():
    pool = make_pool(4)
    cache(pool, b"old start", b"old end")
    cache(pool, b"new start", b"new end")
    pool.allocate()
    assert set(pool.index) == {b"old start", b"new start", b"new end"}


def test_a_hit_makes_a_prefix_young_again():
    pool = make_pool(2)
    old = cache(pool, b"old")
    cache(pool, b"new")
    pool.hold(old)
    pool.release(old)
    pool.allocate()
    assert set(pool.index) == {b"old"}


def test_the_map_shows_held_cached_and_free_blocks():
    pool = make_pool(8)
    held, freed = pool.allocate(), pool.allocate()
    pool.publish(held, b"in use")
    cache(pool, b"kept")
    pool.release([freed])
    assert list(pool.states()) == [BlockState.HELD, BlockState.FREE, BlockState.CACHED]
    pool.forget_prefixes()
    assert list(pool.states()) == [BlockState.HELD, BlockState.FREE, BlockState.FREE]


def test_releasing_twice_is_a_bug():
    pool = make_pool(2)
    block = pool.allocate()
    pool.release([block])
    with pytest.raises(AssertionError, match="twice"):
        pool.release([block])


def test_a_digest_depends_on_the_salt_and_on_every_earlier_token():
    roots = [root_digest(salt) for salt in (None, "", "a", "b", "plain")]
    firsts = [block_digest(root, tokens) for root in roots for tokens in ([1, 2], [2, 1])]
    assert len({block_digest(first, [3, 4]) for first in firsts}) == 10
