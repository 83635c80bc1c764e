"""The relay, when a replica dies between its status line and its first token."""

import asyncio

import pytest

from tests.support.http_client import CHAT, MESSAGES, RESPONSES
from tokenmill.replicas.relay import Relay, unavailable
from tokenmill.server.openai.errors import OPENAI_ERRORS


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
