"""The page's routes, without a browser."""

import logging

import pytest

from tokenmill.engine.cache.blocks import BlockState
from tokenmill.server.page.pool_map import MAX_CELLS, PoolMap, PoolMapper
from tokenmill.server.page.routes import STATUS_PATH

FREE, CACHED, HELD = BlockState


def test_the_status_counts_a_request_and_quotes_nothing_of_it(start_server):
    server = start_server()
    server.runner.hold()
    server.script("A private answer, which is long enough to be under way.")
    call = server.complete(
        "A private question. " * 10, {"x-request-id": "private"}, cache_salt="private", stream=True
    )
    server.runner.advance(1)
    reply = server.get(STATUS_PATH)
    (status,) = reply.json()
    assert b"private" not in reply.body
    assert [key for key, value in status.items() if isinstance(value, str)] == [
        "engine",
        "model",
        "kind",
        "target",
        "weight_format",
    ]
    assert reply.response.getheader("cache-control") == "no-store"
    assert (status["running"], status["waiting"], status["generation_tokens"]) == (1, 0, 1)
    pool = status["pool"]
    assert pool["held"] == sum(pool["map"]["held"]) == server.llm.ledger().kv_blocks > 0
    assert pool["held"] + pool["cached"] + pool["free"] == server.llm.info.num_blocks
    server.runner.release()
    call.events()


@pytest.mark.parametrize("root_path", ["", "/llm"])
def test_only_refused_polls_are_logged(start_server, caplog, root_path):
    caplog.set_level(logging.INFO, "uvicorn.access")
    server = start_server(api_key=["secret"], root_path=root_path)
    for path, key in [(STATUS_PATH, "secret"), (STATUS_PATH, "wrong"), ("/health", "")]:
        assert server.get(path, {"x-api-key": key}).status == (401 if key == "wrong" else 200)
    server.wait_for_handlers(0)  # A line is written when its request ends.
    assert [message.partition(" - ")[2].partition(" total=")[0] for message in caplog.messages] == [
        f'"GET {root_path}{STATUS_PATH} HTTP/1.1" 401',
        f'"GET {root_path}/health HTTP/1.1" 200',
    ]


def test_a_cell_counts_its_blocks():
    states = bytes([HELD, CACHED, HELD, FREE, FREE, FREE, CACHED])
    mapper = PoolMapper(lambda: states, 3 * MAX_CELLS)
    assert mapper.read() == PoolMap(blocks_per_cell=3, held=[2, 0, 0], cached=[1, 0, 1])


@pytest.mark.parametrize("num_blocks", [1, MAX_CELLS, MAX_CELLS + 1, 1_000_003])
def test_the_map_is_bounded_and_loses_no_block(num_blocks):
    states = (bytes([HELD, CACHED, FREE]) * num_blocks)[:num_blocks]
    pool = PoolMapper(lambda: states, num_blocks).read()
    assert len(pool.held) == len(pool.cached) <= MAX_CELLS
    assert (sum(pool.held), sum(pool.cached)) == (states.count(HELD), states.count(CACHED))


@pytest.mark.parametrize(("num_used", "expected"), [(1000, list(range(12))), (90_000, [0, 5, 10])])
def test_a_fuller_pool_is_read_less_often_however_many_ask(num_used, expected):
    now, readings = 0, []

    def block_states():
        readings.append(now)
        return bytes(num_used)

    mapper = PoolMapper(block_states, 100_000, lambda: now)
    while now < 12:
        for _viewer in range(3):
            mapper.read()
        now += 1
    assert readings == expected
