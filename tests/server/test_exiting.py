"""A failed engine always exits, and a signal always ends the server."""

import signal

import pytest

from tests.server.replies import GREEDY
from tests.support.http_client import wait_until
from tests.support.live_server import server_process
from tokenmill.api.engine_thread import EngineThread
from tokenmill.api.stream import Mailbox
from tokenmill.engine.engine import Engine

PRELUDE = """
import sys, threading
from tokenmill.cli import main
from tokenmill.engine.engine import Engine
from tokenmill.server import serve, service

serve._STOPPING_SECONDS = 1

def stuck(*args, **kwargs):
    print("It is stuck.", file=sys.stderr, flush=True)
    threading.Event().wait()

def failing(*args, **kwargs):
    raise MemoryError

"""


def launcher(faults):
    return "-c", f"{PRELUDE}{faults}\nsys.exit(main())"


def no_memory(*args, **kwargs):
    raise MemoryError


def test_a_signal_ends_a_server_whose_event_loop_is_stuck(tiny_folder):
    faults = launcher("service.Service.count_open_requests = stuck")
    with server_process(tiny_folder, "--shutdown-timeout", 600, launcher=faults) as server:
        call = server.get("/load")
        wait_until(lambda: "It is stuck." in server.log, "the loop to be stuck")

        def has_ended():  # A second signal skips the drain, but two at once count as one.
            server.process.send_signal(signal.SIGTERM)
            return server.process.poll() is not None

        wait_until(has_ended, "the server to end")
        assert server.exit_status() == 14 and " in stuck" in server.log
        call.close()


def test_a_failed_engine_exits_even_if_its_way_out_is_stuck(tiny_folder):
    faults = launcher("Engine.step = lambda *_, **__: setattr(Engine, 'clear', stuck) or failing()")
    with server_process(tiny_folder, "--shutdown-timeout", 0, launcher=faults) as server:
        call = server.complete("Hi")
        assert server.exit_status() == 14 and "The engine failed." in server.log
        call.close()


@pytest.mark.parametrize(
    "stages",
    [[(Engine, "take_updates")], [(Engine, "clear"), (EngineThread, "_log_failure")]],
    ids=["delivering", "clearing and logging"],
)
def test_open_requests_are_answered_without_memory_on_the_way_out(start_server, stages):
    server = start_server()
    server.runner.hold()
    call = server.complete("Hi")
    server.runner.wait_for_step()
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in stages:
            patch.setattr(owner, name, no_memory)
        server.runner.failure = RuntimeError("planted")
        server.runner.release()
        assert "The engine failed" in call.error(503)["message"]
        wait_until(lambda: not server.thread.is_alive(), "the server to stop")
    server.llm._engine.clear()


def test_an_update_that_is_lost_fails_its_request_alone(start_server, monkeypatch):
    server, put, lost = start_server(), Mailbox.put, []

    def losing_one(self, update):
        if update.request.prepared.label == "cmpl-unlucky" and not lost:
            lost.append(update)
            raise MemoryError
        return put(self, update)

    monkeypatch.setattr(Mailbox, "put", losing_one)
    server.runner.hold()
    unlucky, other = (
        server.complete("Hi", request_id=name, stream=True, max_tokens=5, **GREEDY)
        for name in ("unlucky", "other")
    )
    server.wait_for_requests(2)
    server.runner.release()
    (only,) = unlucky.events()
    assert "not enough memory" in only["error"]["message"]
    assert other.events()[-1]["choices"][0]["finish_reason"] == "length"
