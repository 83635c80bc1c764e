"""One bound on the memory of all open requests, and all of it given back."""

import contextlib
import gc
import json
import random
import select
import tracemalloc

import pytest

from tests.server.replies import GREEDY, answer
from tests.support.http_client import CHAT, COMPLETIONS, MESSAGES, RESPONSES, wait_until
from tests.support.live_server import live_server
from tests.support.small_models import load_small
from tokenmill.api.prepare import Submission
from tokenmill.engine.request import PreparedRequest

MIB = 2**20
GAUGE = "tokenmill:open_request_bytes"


def wait_for_gauge(server, num_bytes):
    wait_until(lambda: server.metrics()[GAUGE] == num_bytes, f"{num_bytes} bytes to be held")


def padded(size):
    return json.dumps({"prompt": "Hi", "max_tokens": 1}).encode().ljust(size)


def all_but_a_byte(server, size, headers=None):
    headers = {"Content-Length": str(size + 1), **(headers or {})}
    return server.post(COMPLETIONS, padded(size), headers)


def stall(server, sizes, headers=None):
    calls, held = [], server.metrics()[GAUGE]
    for size in sizes:
        calls.append(all_but_a_byte(server, size, headers))
        wait_for_gauge(server, held := held + size)
    return calls


def ids(num_prompts, length):
    return [random.Random(seed).choices(range(300, 9000), k=length) for seed in range(num_prompts)]


def test_bodies_being_read_are_counted_and_leave_room_for_small_requests(start_server):
    server = start_server(max_open_request_bytes="8M")
    stalled = stall(server, [MIB] * 7)
    assert server.get("/load").json()["server_load"] == 7
    assert server.metrics()["tokenmill:max_open_request_bytes"] == 8 * MIB
    for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES):
        refused = server.post(path, padded(MIB))
        assert refused.response.headers["retry-after"] == "1"
        error = refused.json(503)["error"]
        assert "max_open_request_bytes" in error["message"]
        assert error["type"] == ("overloaded_error" if path == MESSAGES else "Service Unavailable")
    assert answer(server.chat("Hi", max_tokens=2))
    stalled.pop().close()
    wait_for_gauge(server, 6 * MIB)
    stalled[0].connection.send(b" ")
    assert answer(stalled[0])
    for call in stalled:
        call.close()
    wait_for_gauge(server, 0)
    assert server.get("/load").json()["server_load"] == 0


def test_one_key_leaves_room_for_another(start_server):
    server = start_server(max_open_request_bytes="8M", api_key=["red", "blue"], public_metrics=True)
    red, blue = ({"x-api-key": key} for key in ("red", "blue"))
    stalled = stall(server, [MIB] * 6 + [MIB // 2, MIB // 4, MIB // 8], red)
    assert server.post(COMPLETIONS, padded(MIB // 8), red).status == 503
    assert answer(server.post(COMPLETIONS, padded(MIB // 8), blue))
    for call in stalled:
        call.close()


def test_a_stranger_holds_no_memory_through_the_routes_that_need_no_key(start_server):
    server = start_server(api_key=["red"], public_metrics=True)
    with contextlib.closing(server.post("/ping", padded(999), {"Content-Length": "1000"})) as call:
        assert call.status == 200
        assert server.metrics()[GAUGE] == 0


@pytest.mark.parametrize(("piece", "status"), [(1, 408), (2000, 200)])
def test_a_body_that_only_trickles_gives_its_memory_back(start_server, piece, status):
    server = start_server(client_timeout=0.5)
    call = server.post(COMPLETIONS, padded(8000), {"Content-Length": str(8000 + 20 * piece)})
    for _ in range(20):
        if not select.select([call.connection.sock], [], [], 0.05)[0]:
            call.connection.send(b" " * piece)
    assert call.status == status
    call.close()
    wait_for_gauge(server, 0)


def test_one_request_is_served_however_low_the_bound(start_server):
    server = start_server(max_open_request_bytes=1)
    (stalled,) = stall(server, [MIB])
    assert server.complete("Hi").error(503)
    assert server.get("/health").status == 200
    stalled.connection.send(b" ")
    assert answer(stalled)
    wait_for_gauge(server, 0)
    assert answer(server.complete("Hi", max_tokens=50, logprobs=5, **GREEDY))


def test_a_request_past_the_bound_and_small_ones_do_not_shut_each_other_out(start_server):
    server = start_server(max_open_request_bytes="2M")
    stalled = stall(server, [1000, 3 * MIB])
    assert answer(server.complete("Hi", max_tokens=2))
    assert server.post(COMPLETIONS, padded(MIB)).status == 503
    for call in stalled:
        call.close()


@pytest.mark.parametrize("stream", [False, True])
def test_waiting_ids_take_four_bytes_and_the_gauge_covers_them(start_server, stream):
    server = start_server()
    body = {"prompt": ids(100, 2000), "max_tokens": 1, "stream": stream}
    body = json.dumps(body).encode()
    server.runner.hold()
    first = server.complete("Hi")
    server.runner.wait_for_step()
    tracemalloc.start()
    try:
        call = server.post(COMPLETIONS, body)
        server.wait_for_requests(101)
        charged = server.metrics()[GAUGE]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 200_000 * 4 < held < 200_000 * 4 + 100 * 7000
    assert held < charged < 2 * held
    call.close()
    first.close()
    wait_for_gauge(server, 0)


def test_waiting_requests_fill_the_bound_and_those_admitted_finish(start_server):
    server = start_server(max_open_request_bytes="512K")
    server.runner.hold()
    calls = []
    while (call := server.complete("Hi", max_tokens=20, stream=True, **GREEDY)).status == 200:
        calls.append(call)
        assert server.metrics()[GAUGE] <= MIB / 2 and len(calls) < 100
    assert call.error(503) and len(calls) > 10
    server.runner.release()
    assert {answer(call)["finish_reason"] for call in calls} == {"length"}
    wait_for_gauge(server, 0)


def test_output_that_outgrows_the_bound_ends_with_a_503(start_server):
    server = start_server(max_open_request_bytes="512K")
    stalled = stall(server, [MIB // 8] * 3)
    assert len(server.complete("Hi", n=16, max_tokens=1).json()["choices"]) == 16
    fields = {"n": 16, "max_tokens": 40, "logprobs": 20, "ignore_eos": True}
    assert "max_open_request_bytes" in server.complete("Hi", **fields).error(503)["message"]
    for call in stalled:
        call.close()
    wait_for_gauge(server, 0)
    assert len(server.complete("Hi", **fields).json()["choices"]) == 16


def test_all_is_given_back_however_a_request_ends(start_server):
    server = start_server(client_timeout=0.5, max_body_bytes=MIB, max_request_bytes=20_000)
    timed_out = all_but_a_byte(server, 5000)
    gc.disable()
    try:
        for call, status in (
            (server.post(COMPLETIONS, b"{" * 50), 400),
            (server.post(COMPLETIONS, padded(2 * MIB)), 413),
            (server.complete("Hi", model="other"), 404),
            (server.complete([5] * 5000), 400),
            (server.complete("Hi", guided_regex="("), 400),
            (server.complete("Hi", n=8, max_tokens=500, logit_bias={"500": 100}), 400),
            (server.complete(["a", "b"], n=2, echo=True, logprobs=1, stream=True), 200),
            (server.post("/tokenize", {"prompt": "1," * 100_000, "return_token_strs": True}), 200),
            (timed_out, 408),
        ):
            assert (call.status, bool(call.body)) == (status, True)
        wait_for_gauge(server, 0)
        server.runner.hold()
        left, failed = (
            [server.chat("Hi", stream=stream) for stream in (False, True)] for _ in range(2)
        )
        server.wait_for_requests(4)
        before = server.llm.memory.num_bytes
        for call in left:
            call.close()
        wait_until(lambda: 0 < server.llm.memory.num_bytes < 0.6 * before, "half to be given back")
        server.runner.failure = RuntimeError("planted")
        server.runner.release()
        assert all(b"The engine failed" in call.body for call in failed)
        wait_until(lambda: server.llm.memory.num_bytes == 0, "all to be given back")
    finally:
        gc.enable()


@pytest.mark.parametrize("stream", [False, True])
def test_what_has_ended_is_freed_without_the_garbage_collector(start_server, stream):
    def count_live():
        return sum(type(each) in (Submission, PreparedRequest) for each in gc.get_objects())

    server = start_server(max_request_bytes=20_000)
    gc.collect()
    gc.disable()
    try:
        before = count_live()
        assert server.complete([5] * 5000, stream=stream).error()
        server.runner.hold()
        left = server.complete(["a", "b", "c"], stream=stream)
        server.wait_for_requests(3)
        left.close()
        server.wait_for_handlers(0)
        server.runner.release()
        fields = {"n": 4, "max_tokens": 200, "logit_bias": {"500": 100}, "stream": stream}
        assert server.complete(["a", "b"], **fields).body
        server.wait_until_empty()
        wait_until(lambda: count_live() <= before, "all to be freed")
    finally:
        gc.enable()


def test_several_models_have_one_bound(tiny_loaded, small_models):
    texts = {"model": "embedder", "input": ["mill"] * 100}
    with (
        contextlib.closing(load_small(small_models["embedder"])) as embedder,
        live_server(
            tiny_loaded, others={"embedder": embedder}, max_open_request_bytes="1M"
        ) as server,
    ):
        server.runners["embedder"].hold()
        waiting = server.post("/v1/embeddings", texts)
        server.runners["embedder"].wait_for_step()
        assert server.complete(ids(100, 4), max_tokens=1).error(503)
        server.runners["embedder"].release()
        assert len(waiting.json()["data"]) == 100
        wait_for_gauge(server, 0)
        assert len(server.complete(ids(100, 4), max_tokens=1).json()["choices"]) == 100


def test_a_waiting_pooling_request_holds_its_ids_once(several):
    texts = [
        [101, *random.Random(seed).choices(range(200, 900), k=198), 102] for seed in range(400)
    ]
    body = json.dumps({"model": "embedder", "input": texts}).encode()
    several.runners["embedder"].hold()
    first = several.post("/v1/embeddings", {"model": "embedder", "input": "mill"})
    several.runners["embedder"].wait_for_step()
    tracemalloc.start()
    try:
        call = several.post("/v1/embeddings", body)
        wait_until(lambda: several.engines["embedder"].ledger().requests == 401, "all to wait")
        several.metrics()  # The event loop has then let go of the body's ids.
        ids_held = sum(
            it.size
            for it in tracemalloc.take_snapshot().statistics("filename")
            if it.traceback[0].filename.endswith("token_ids.py")
        )
    finally:
        tracemalloc.stop()
    assert 80_000 * 4 <= ids_held < 80_000 * 5
    call.close()
    first.close()
