"""The client over real sockets. Times are bounded from below, which holds under any load."""

import asyncio
import time

import pytest
from aiohttp import web

from tests.bench.mock_server import (
    CUT,
    DONE,
    HANG,
    ScriptedServer,
    delta,
    event,
    full_answer,
    token,
    usage,
)
from tokenmill.bench.client import Target, connect
from tokenmill.bench.figures import FigureOptions, compute_figures
from tokenmill.bench.load import LoadPlan, send_load
from tokenmill.bench.workload.samples import BenchRequest, Sample, number_requests
from tokenmill.exceptions import TokenmillError


def load_of(prompts, arrival_times=None, **options):
    requests = number_requests([Sample(prompt, 1, 3) for prompt in prompts], "id-")
    return LoadPlan("mock", requests, arrival_times or [0.0] * len(requests), **options)


def measure(server, load, timeout=60, on_reply=lambda reply: None):
    async def run():
        async with server.running(), connect(Target(server.url, timeout=timeout)) as client:
            return await send_load(client, load, asyncio.Event(), on_reply)

    return compute_figures(asyncio.run(run()), FigureOptions(detailed=True), len)


def test_the_role_is_no_first_token_and_the_usage_no_last():
    script = [delta(role="assistant", content=""), 0.3, delta(content="a"), 0.2]
    script += [delta("length", content="bc"), 0.2, usage(9, 3), DONE]
    figures = measure(ScriptedServer(lambda body: script), load_of(["hi"]))
    (ttft,), ((gap,),), (e2el,) = figures["ttfts"], figures["itls"], figures["latencies"]
    assert 0.3 <= ttft < e2el < figures["duration"]
    assert e2el >= 0.5
    assert figures["mean_tpot_ms"] == pytest.approx(1000 * gap / 2)
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (9, 3)


def test_a_stream_sent_byte_by_byte_reads_like_one_sent_at_once():
    parts = [token("a"), b": ping\n\n", token(" é"), token(" 猫\u2028", "stop"), usage(1, 4), DONE]
    stream = b"".join(parts).replace(b"\n", b"\r\n")
    scripts = {"whole": [stream], "bytes": [s for byte in stream for s in (bytes([byte]), 1e-6)]}
    figures = measure(ScriptedServer(lambda body: scripts[body["prompt"]]), load_of(scripts))
    assert figures["generated_texts"] == ["a é 猫\u2028"] * 2
    assert figures["output_lens"] == [4, 4]
    assert [len(gaps) for gaps in figures["itls"]] == [2, 2]


def test_failures_are_counted_with_their_causes_and_kept_out_of_the_figures():
    two = [token("a"), token("b")]
    scripts = {
        "": [0.1, *two, usage(5, 2), DONE],
        "the reply had no output": [DONE],
        "error event: boom": [*two, event({"error": {"message": "boom"}}), DONE],
        "the stream was cut before its end": [*two, CUT],
        "HTTP 503: full": web.json_response({"error": {"message": "full"}}, status=503),
        "HTTP 307: Temporary Redirect": web.Response(
            status=307, headers={"Location": "/v1/models"}
        ),
        "not a stream: no": web.json_response({"message": "no"}),
    }
    figures = measure(ScriptedServer(lambda body: scripts[body["prompt"]]), load_of(scripts))
    assert figures["errors"] == list(scripts)
    assert (figures["completed"], figures["failed"]) == (1, 6)
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (5, 2)
    assert figures["median_ttft_ms"] >= 100


def test_a_time_out_is_a_failure():
    figures = measure(ScriptedServer(lambda body: [token("a"), HANG]), load_of("a"), timeout=0.1)
    assert figures["errors"] == ["timed out after 0.1 s"]


def test_a_connection_held_open_after_the_end_is_no_failure():
    figures = measure(ScriptedServer(lambda body: [*full_answer(body), HANG]), load_of("a"))
    assert figures["errors"] == [""]


def test_a_server_that_takes_one_request_for_each_connection_fails_none():
    class OneShot(ScriptedServer):
        async def complete(self, request):
            if request.transport in self.connections:
                request.transport.close()
            return await super().complete(request)

    assert measure(OneShot(), load_of("abc", max_concurrency=1))["errors"] == [""] * 3


def test_requests_leave_on_schedule_without_waiting_for_answers():
    def script(body):
        while len(server.bodies) < 150:  # More than a connection pool holds by default.
            yield 0.02
        yield from full_answer(body)

    server, due = ScriptedServer(script), [number / 500 for number in range(150)]
    figures = measure(server, load_of("a" * 150, due), timeout=30)
    assert figures["completed"] == 150
    assert all(sent >= time - 1e-6 for sent, time in zip(figures["start_times"], due, strict=True))


def test_waiting_for_a_slot_is_queue_time_and_not_latency():
    server = ScriptedServer(lambda body: [0.1, *full_answer(body)])
    figures = measure(server, load_of("abcdef", max_concurrency=2))
    assert server.most_open <= figures["max_concurrent_requests"] == 2
    assert min(figures["queue_times"][4:]) >= 0.2
    assert sum(figures["latencies"]) <= 2 * figures["duration"]


def test_a_client_that_cannot_keep_up_says_so():
    def burn(reply):
        until = time.thread_time() + 0.15
        while time.thread_time() < until:
            pass

    figures = measure(ScriptedServer(), load_of("abcd", max_concurrency=1), on_reply=burn)
    assert figures["client_cpu_time"] >= 0.6
    assert "The client is the bottleneck" in figures["warnings"][0]


def test_duplicate_ids_are_refused_before_anything_is_sent():
    server, twin = ScriptedServer(), BenchRequest("twin", Sample("a", 1, 1))
    with pytest.raises(TokenmillError, match="2 requests have the id 'twin'"):
        measure(
            server, LoadPlan("mock", [twin, BenchRequest("other", twin.sample), twin], [0.0] * 3)
        )
    assert server.bodies == []
