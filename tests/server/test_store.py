"""The store of responses by itself: its bounds, and what outlives what."""

import asyncio
import functools
import random

from tests.support.http_client import wait_until
from tokenmill.server.store import ResponseStore, StoredResponse


def on_a_loop(test):
    @functools.wraps(test)
    def run():
        asyncio.run(test())

    del run.__wrapped__  # Pytest would take it for an asynchronous test.
    return run


def new(store, previous=None, size=1000, owner=None):
    return StoredResponse(store.new_id(), owner, previous, b"{}", b"x" * size, (b"{}",))


def added(store, previous=None, size=1000, owner=None):
    response = new(store, previous, size, owner)
    assert store.add(response)
    return response


def holds(store, response):
    return response.id in store.find([response.id], response.owner)


@on_a_loop
async def test_the_least_recently_used_conversation_goes_first_and_from_its_end():
    store = ResponseStore(35_000, 60)
    first = added(store, size=10_000)
    second, other = added(store, first, 10_000), added(store, size=10_000)
    assert holds(store, second)
    added(store, size=10_000)
    assert not holds(store, other)
    added(store, size=10_000)
    assert not holds(store, second) and holds(store, first)
    assert store.num_evicted == 2


@on_a_loop
async def test_a_conversation_larger_than_the_store_evicts_nothing():
    store = ResponseStore(20_000, 60)
    first = added(store, size=10_000)
    assert not store.add(new(store, first, 10_000))
    assert holds(store, first) and len(store) == 1


@on_a_loop
async def test_a_key_borrows_free_room_and_gives_it_back():
    store = ResponseStore(110_000, 60)
    early = [added(store, size=10_000, owner=0) for _ in range(10)]
    assert all(holds(store, response) for response in early)
    assert not store.add(new(store, size=60_000, owner=1)) and len(store) == 10
    late = [added(store, size=10_000, owner=1) for _ in range(100)]
    assert [response for response in early + late if holds(store, response)] == early[5:] + late[
        -5:
    ]
    assert not store.find([early[-1].id], 1)


@on_a_loop
async def test_a_key_within_an_equal_share_loses_nothing_to_the_others():
    for seed in range(30):
        rng, store = random.Random(seed), ResponseStore(30_000, 60)
        modest, latest = [], {1: None, 2: None}
        for _ in range(200):
            owner, size = rng.randrange(3), rng.randrange(rng.choice([2000, 25_000]))
            response = new(store, rng.choice([None, latest.get(owner)]), size, owner)
            if owner and store.add(response):
                assert holds(store, response)
                latest[owner] = response
            elif not owner and sum(it.num_bytes for it in [*modest, response]) <= 10_000:
                assert store.add(response)
                modest.append(response)
            assert store.num_bytes <= store.max_bytes
        assert modest and store.num_evicted and all(holds(store, it) for it in modest)


@on_a_loop
async def test_use_keeps_a_whole_conversation_from_expiring():
    now = 0
    store = ResponseStore(10**6, 60, clock=lambda: now)
    first, unused = added(store), added(store)
    second = added(store, first)
    now = 59
    assert holds(store, second)
    now = 60
    assert holds(store, first) and not holds(store, unused)


@on_a_loop
async def test_an_idle_store_empties_itself():
    store = ResponseStore(10**6, 0.01)
    added(store)
    await asyncio.to_thread(wait_until, lambda: not store.num_bytes, "an empty store")
    assert len(store) == 0


@on_a_loop
async def test_the_accounts_hold_whatever_happens_while_responses_are_generated():
    for seed in range(30):
        rng, store = random.Random(seed), ResponseStore(20_000, 60)
        finished, deleted = [], set()
        for _ in range(200):
            earlier = rng.choice([None, *finished[-12:]])  # It may be gone from the store by now.
            if earlier and rng.random() < 0.3:
                store.delete(earlier)
                deleted.add(earlier)
            elif store.add(response := new(store, earlier, rng.randrange(3000))):
                assert holds(store, response)
                finished.append(response)
            store.find([it.id for it in rng.sample(finished, min(len(finished), 3))], None)
            assert store.num_bytes <= store.max_bytes
        readable = {response for response in finished if holds(store, response)}
        needed = {link for response in readable for link in response.chain()}
        assert not readable & deleted
        assert (len(store), store.num_bytes) == (len(needed), sum(r.num_bytes for r in needed))
