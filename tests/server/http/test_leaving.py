"""A client that leaves stops its work within a step, and leaves nothing behind."""

import asyncio
import contextlib
import gc
import http.client
import json
import socket
import struct
import weakref

import pytest

from tests.server.replies import GREEDY, answer, answers, joined
from tests.support.http_client import COMPLETIONS, MESSAGES, RESPONSES, wait_until
from tests.support.steered_runner import PATIENCE_SECONDS
from tokenmill.engine.records import Ledger
from tokenmill.engine.request import Request
from tokenmill.server.http.exchange import Exchange
from tokenmill.server.jobs.generation import GenerationJob

ENDLESS = {"n": 3, "seed": 0, "max_tokens": 1000, "ignore_eos": True}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def leave(server, call):
    """The engine is inside a step. That step must be its last."""
    server.runner.wait_for_step()
    num_steps = server.runner.num_steps
    call.close()
    server.wait_for_handlers(0)
    server.runner.release()
    server.wait_until_empty()
    assert server.runner.num_steps == num_steps + 1
    metrics = server.metrics()
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert metrics[f"vllm:{gauge}"] == 0


def raw_request(**fields):
    body = json.dumps({"prompt": "Hi", **fields}).encode()
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


@either_way
def test_while_decoding(server, stream):
    server.runner.hold()
    call = server.chat("Hi", stream=stream, **ENDLESS)
    server.runner.advance(3)
    assert server.llm.ledger().sequences == 3
    leave(server, call)


@either_way
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_on_the_other_apis(server, path, stream):
    fields = {"model": "tiny", "stream": stream, "ignore_eos": True}
    turns = [{"role": "user", "content": "Hi"}]
    own = {"input": turns} if path == RESPONSES else {"messages": turns, "max_tokens": 1000}
    server.runner.hold()
    call = server.post(path, own | fields)
    server.runner.advance(3)
    assert server.llm.ledger().sequences == 1
    leave(server, call)


@either_way
def test_with_several_prompts(server, stream):
    server.runner.hold()
    call = server.complete(["red", "green", "blue"], stream=stream, **ENDLESS)
    server.runner.advance(3)
    assert server.llm.ledger().sequences == 9
    leave(server, call)


@either_way
def test_after_one_choice_has_finished(server, stream):
    server.script("Short.", "Long. " * 200, "Longer. " * 200)
    server.runner.hold()
    call = server.chat("Hi", stream=stream, n=3, seed=0)
    server.runner.advance(4)
    assert server.llm.ledger().sequences == 2
    leave(server, call)


@either_way
def test_in_prefill_with_a_key_and_cors_on(start_server, stream):
    server = start_server(
        limits={"max_rows": 64}, api_key=["key"], allowed_origins=["*"], public_metrics=True
    )
    headers = {"Authorization": "Bearer key", "Origin": "https://example.test"}
    server.runner.hold()
    call = server.complete(list(range(100, 1100)), headers, stream=stream, **ENDLESS)
    server.runner.advance(2)
    assert server.llm.stats().counters.generation_tokens == 0 < server.llm.ledger().kv_blocks
    leave(server, call)


@either_way
def test_while_queued(start_server, stream):
    server = start_server(max_num_seqs=1)
    server.runner.hold()
    running = server.complete("First", max_tokens=10, **GREEDY)
    server.runner.advance()
    queued = server.chat("Hi", stream=stream, **ENDLESS)
    server.wait_for_requests(2)
    server.runner.advance()
    assert server.llm.stats().waiting == 3
    queued.close()
    server.wait_for_handlers(1)
    server.runner.advance()
    assert server.llm.ledger()[:2] == (1, 1)
    server.runner.release()
    assert answer(running)["finish_reason"] == "length"
    assert server.llm.stats().counters.generation_tokens == 10


@either_way
def test_while_preempted(start_server, stream):
    server = start_server(limits={"num_blocks": 6})
    server.runner.hold()
    call = server.complete("Hi", stream=stream, **ENDLESS | {"max_tokens": 80})
    while not server.llm.stats().counters.preemptions:
        server.runner.advance()
    assert server.llm.stats().waiting > 0
    leave(server, call)


@pytest.mark.parametrize("together", [True, False], ids=["in one write", "sent later"])
def test_with_another_request_pipelined_behind(server, together):
    request = raw_request(**ENDLESS)
    server.runner.hold()
    client = socket.create_connection(("127.0.0.1", server.port))
    client.sendall(request * 2 if together else request)
    server.runner.advance(2)
    if not together:
        client.sendall(request)
        assert server.get("/health").body == b""  # By now the server has read it.
    leave(server, client)


def test_before_the_body_is_complete(server):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(raw_request()[:-3])
        server.wait_for_handlers(1)
    server.wait_for_handlers(0)
    assert server.llm.ledger() == Ledger()


@either_way
def test_abort_by_label_ends_every_namesake_with_a_reply(server, stream):
    server.runner.hold()
    calls = [server.chat("Hi", stream=stream, request_id="doomed", **ENDLESS) for _ in range(2)]
    server.wait_for_requests(2)

    async def abort():
        aborting = asyncio.create_task(server.llm.abort("chatcmpl-doomed"))
        await asyncio.sleep(0)
        server.runner.release()
        await aborting

    asyncio.run(abort())
    for call in calls:
        assert [choice["finish_reason"] for choice in answers(call)] == ["abort"] * 3


def test_two_hundred_dropped_streams_leave_no_object_behind(server):
    def num_alive():
        gc.collect()
        return sum(type(each) in (Request, GenerationJob, Exchange) for each in gc.get_objects())

    before = num_alive()
    for _ in range(200):
        call = server.chat("Hi", stream=True, **ENDLESS | {"max_tokens": 300})
        call.next_event()
        call.close()
    server.wait_until_empty()
    wait_until(lambda: not server.server.server_state.connections, "the connections to close")
    assert num_alive() <= before + 1  # The idle engine thread may still name its last request.


@contextlib.contextmanager
def stalled_reader(server):
    """Streams to a client that reads nothing, until the kernel takes no more."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        wait_until(lambda: server.server.server_state.connections, "the connection")
        (transport,) = [each.transport for each in server.server.server_state.connections]
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        server.runner.hold()
        client.sendall(raw_request(stream=True, logprobs=20, **ENDLESS | {"max_tokens": 200}))
        while not transport.get_write_buffer_size():
            server.runner.advance()
        server.runner.allow(30)  # The kernel may yet take a little, but not this much.
        yield client, transport


def test_a_stalled_reader_is_buffered_no_further_and_can_catch_up(start_server):
    server = start_server()
    with stalled_reader(server) as (client, transport):
        server.runner.release()
        server.wait_for_requests(0)
        assert transport.get_write_buffer_size() < 50_000
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        response = http.client.HTTPResponse(client)
        response.begin()
        *events, _ = response.read().removesuffix(b"\n\n").split(b"\n\n")
    assert sum(map(len, events)) > 200_000
    choices = joined([json.loads(event.removeprefix(b"data: ")) for event in events])
    assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [200] * 3


def test_a_stalled_reader_is_dropped_in_the_end(start_server):
    server = start_server(client_timeout=1)
    with stalled_reader(server) as (_, transport):
        wait_until(transport.is_closing, "the drop")
        server.wait_for_handlers(0)
        server.runner.release()
        server.wait_until_empty()
    assert server.metrics()["vllm:request_success_total:abort"] == 3


def test_a_body_that_stops_arriving_gets_408(start_server):
    server = start_server(client_timeout=1)  # The head must arrive within this too.
    call = server.post(COMPLETIONS, b'{"prompt":', {"Content-Length": "100"})
    assert "for 1 seconds" in call.error(408)["message"]


@pytest.mark.parametrize("sent", [b"", b"POST /v1/compl"], ids=["nothing", "half a head"])
def test_a_connection_that_falls_silent_before_a_request_is_closed(start_server, sent):
    server = start_server(client_timeout=1)
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as client:
        client.sendall(sent)
        assert client.recv(1) == b""


def test_a_client_that_waits_for_its_answer_is_not_taken_for_silent(start_server):
    server = start_server(client_timeout=1)
    server.runner.hold()
    waiting = server.complete("Hi")
    server.runner.wait_for_step()
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as silent:
        assert silent.recv(1) == b""
    server.runner.release()
    assert answer(waiting)


def test_a_connection_that_is_reset_after_its_reply_is_freed(start_server):
    server = start_server()
    call = server.get("/health")
    assert call.response.read() == b""
    (connection,) = map(weakref.ref, server.server.server_state.connections)
    call.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    call.close()

    def is_freed():
        gc.collect()
        return connection() is None

    wait_until(is_freed, "the connection to be freed")
