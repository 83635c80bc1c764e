"""The ingress at moments that a real Ray cannot be made to hit."""

import asyncio
import json

import pytest
from ray.exceptions import TaskCancelledError

from tests.support.http_client import CHAT, MESSAGES, RESPONSES
from tokenmill.replicas import ingress
from tokenmill.replicas.relay import Relay, unavailable
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.errors import ApiError
from tokenmill.server.jobs import generation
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


@pytest.mark.parametrize("media_type", [b"application/json", b"text/event-stream"])
def test_a_reply_too_large_for_ray_to_buffer_ends_in_an_error(monkeypatch, media_type):
    monkeypatch.setattr(generation, "MAX_HELD_REPLY_BYTES", 25)

    async def batches():
        headers = [(b"content-type", media_type)]
        yield [{"type": "http.response.start", "status": 200, "headers": headers}]
        while True:
            yield [{"type": "http.response.body", "body": b"data: half", "more_body": True}]

    async def run():
        sent = asyncio.Queue()
        relay = Relay(None, CHAT, OPENAI_ERRORS, sent.put)
        with pytest.raises(ApiError) as raised:
            await relay._forward(batches())
        await relay.fail(raised.value)
        return [sent.get_nowait() for _ in range(sent.qsize())]

    start, *parts = asyncio.run(run())
    body = b"".join(part["body"] for part in parts)
    if media_type == b"application/json":
        assert start["status"] == 400
    else:
        body = body.split(b"\n\n")[1].removeprefix(b"data: ")
    assert "larger than 25 bytes" in json.loads(body)["error"]["message"]
