"""The ingress at moments that a real Ray cannot be made to hit."""

import asyncio

import pytest
from ray.exceptions import TaskCancelledError

from tests.support.http_client import CHAT, MESSAGES, RESPONSES
from tokenmill.replicas import ingress
from tokenmill.replicas.relay import Relay, unavailable
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.settings import ServerSettings


@pytest.mark.parametrize(
    ("path", "opening"),
    [(CHAT, b"data: {"), (MESSAGES, b"event: error\n"), (RESPONSES, b"event: error\n")],
)
def test_a_stream_cut_before_its_first_event_ends_in_the_framing_of_its_api(path, opening):
    async def run():
        sent = asyncio.Queue()
        relay = Relay(None, path, OPENAI_ERRORS, sent.put)
        await relay._write({"type": "http.response.start", "status": 200, "headers": []})
        await relay.fail(unavailable("It has died."))
        return [sent.get_nowait() for _ in range(sent.qsize())]

    _, ending = asyncio.run(run())
    assert ending["body"].startswith(opening) and not ending.get("more_body")


def test_a_disconnect_that_cancels_the_read_of_the_body_is_no_failure(monkeypatch, caplog):
    monkeypatch.setattr(ingress, "keep_to_loopback", lambda: None)
    deployment = ingress.Ingress.__base__(None, ServerSettings(), has_affinity=True)

    async def receive():
        raise TaskCancelledError()

    async def run():
        sent = asyncio.Queue()
        await deployment._handle({"type": "http", "path": CHAT}, receive, sent.put)
        return sent.get_nowait()["status"], await deployment.drain()

    assert asyncio.run(run()) == (503, 0)
    assert not caplog.records
