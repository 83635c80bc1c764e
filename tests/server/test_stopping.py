"""Draining, and the engine's death."""

import re
import signal

import pytest
import uvicorn

from tests.server.replies import GREEDY, answer
from tests.support.http_client import COMPLETIONS, wait_until
from tests.support.live_server import server_process
from tokenmill.server.serve import Server

FAILING_THIRD_STEP = """
import itertools, sys
from tokenmill.cli import main
from tokenmill.engine.engine import Engine

step, steps = Engine.step, itertools.count(1)

def failing(*args, **kwargs):
    if next(steps) == 3:
        raise RuntimeError("planted")
    return step(*args, **kwargs)

Engine.step = failing
sys.exit(main())
"""

ENDLESS_TOKENISING = """
import sys, threading
from tokenmill.cli import main
from tokenmill.text.tokenizer.tokenizer import Tokenizer

encode = Tokenizer.encode

def stuck(self, text, *args, **kwargs):
    return threading.Event().wait() if text == "stuck" else encode(self, text, *args, **kwargs)

Tokenizer.encode = stuck
sys.exit(main())
"""


def open_two(server):
    server.runner.hold()
    calls = [server.chat("Hi", stream=stream, max_tokens=30, **GREEDY) for stream in (False, True)]
    server.wait_for_requests(2)
    return calls


def signal_to(server):
    server.server.handle_exit(signal.SIGTERM, None)
    wait_until(lambda: not server.server.servers[0].is_serving(), "the listener to close")


def assert_both_fail(plain, streamed, cause):
    assert cause in plain.error(503)["message"]
    assert cause in streamed.events()[-1]["error"]["message"]


def test_open_requests_finish_after_a_signal(start_server):
    server = start_server()
    plain, streamed = open_two(server)
    idle = server.get("/health")
    assert idle.response.read() == b""  # Its connection stays open, and must not delay the exit.
    signal_to(server)
    server.runner.release()
    assert answer(plain) == answer(streamed)
    wait_until(lambda: not server.thread.is_alive(), "the server to stop")
    assert not server.llm.errored


@pytest.mark.parametrize(("timeout", "num_signals"), [(0.05, 1), (600, 2)])
def test_the_timeout_or_a_second_signal_ends_them_with_an_error(start_server, timeout, num_signals):
    server = start_server(shutdown_timeout=timeout)
    calls = open_two(server)
    half_sent = server.post(COMPLETIONS, b"{", {"Content-Length": "100"})
    server.wait_for_handlers(3)
    for _ in range(num_signals):
        signal_to(server)
    wait_until(lambda: server.llm.is_stopped, "the engine to be told")
    server.runner.release()
    assert_both_fail(*calls, "shut down")
    wait_until(lambda: not server.thread.is_alive(), "the server to stop")
    half_sent.close()


def test_a_failing_step_fails_open_requests_health_and_new_requests(start_server, monkeypatch):
    monkeypatch.setattr(Server, "on_tick", uvicorn.Server.on_tick)  # Stay up to be asked.
    server = start_server()
    calls = open_two(server)
    several = server.complete(["a", "b"], stream=True)
    server.wait_for_requests(4)
    server.runner.failure = RuntimeError("planted")
    server.runner.release()
    assert_both_fail(*calls, "The engine failed; the log has the cause.")
    assert several.events()[-1]["error"]["code"] == 503
    assert server.get("/health").error(503) and server.chat("Hi", stream=True).error(503)
    signal_to(server)


def test_a_process_whose_engine_dies_exits_with_a_failure(tiny_folder):
    with server_process(tiny_folder, launcher=("-c", FAILING_THIRD_STEP)) as server:
        *chunks, last = server.complete("Hi", stream=True, **GREEDY).events()
        assert chunks and last["error"]["message"] == "The engine failed; the log has the cause."
        assert server.exit_status() == 1 and "RuntimeError: planted" in server.log


def test_a_process_drains_on_sigterm_and_exits_with_success(tiny_folder):
    with server_process(tiny_folder) as server:
        dropped = server.complete("Hi", stream=True, max_tokens=4000, **GREEDY)
        dropped.next_event()
        prefill = server.complete(list(range(100, 3100)), stream=True, max_tokens=1)
        assert prefill.status == 200
        dropped.close()
        last = server.complete(list(range(200, 3200)), stream=True, max_tokens=200, **GREEDY)
        assert last.status == 200
        server.process.send_signal(signal.SIGTERM)
        assert answer(prefill)["finish_reason"] == answer(last)["finish_reason"] == "length"
        assert server.exit_status() == 0
        assert "Traceback" not in server.log
        assert re.search(
            r"Kernels: \w+ on \d+ threads. Weights: .* KV cache: .* tokens", server.log
        )
        assert f"{server.url} (this machine only" in server.log


def test_work_outside_the_engine_is_counted_and_does_not_hold_up_the_exit(tiny_folder):
    flags = ("--shutdown-timeout", 0)
    with server_process(tiny_folder, *flags, launcher=("-c", ENDLESS_TOKENISING)) as server:
        calls = [server.post(path, {"prompt": "stuck"}) for path in ("/tokenize", COMPLETIONS)]
        wait_until(lambda: server.get("/load").json()["server_load"] == 2, "both to be counted")
        assert server.metrics()["vllm:num_requests_waiting"] == 2
        server.process.send_signal(signal.SIGTERM)
        assert all("shut down" in call.error(503)["message"] for call in calls)
        assert server.exit_status() == 0
