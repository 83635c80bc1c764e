"""A reply is serialized as it is read, so its size does not decide its memory."""

import asyncio
import math
import socket
from unittest import mock

import pytest

from tests.server.replies import answers
from tests.support.http_client import COMPLETIONS, Call, wait_until
from tokenmill.server.apis.openai import completions
from tokenmill.server.errors import ApiError
from tokenmill.server.http.endpoint import RequestHead
from tokenmill.server.jobs import chunks, run
from tokenmill.server.model import ServedModel
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings

ECHO = {"echo": True, "logprobs": 20, "max_tokens": 1, "seed": 0}


def test_a_reply_of_many_chunks_equals_one_sent_whole(server, monkeypatch):
    whole = server.complete(["red", "green grass"], n=3, **ECHO)
    assert whole.response.headers["content-length"]
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 100)
    for stream in (False, True):
        pieces = server.complete(["red", "green grass"], n=3, stream=stream, **ECHO)
        assert pieces.response.headers["transfer-encoding"] == "chunked"
        assert answers(pieces) == answers(whole)


@pytest.mark.parametrize("stream", [False, True])
def test_choices_that_nobody_reads_are_never_serialized(start_server, monkeypatch, stream):
    server = start_server()
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(chunks, "_SLICE_SECONDS", math.inf)  # So that no clock decides the count.
    writer = completions._CompletionWriter
    connection = server.connect()
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.sock.connect(("127.0.0.1", server.port))
    wait_until(lambda: server.server.server_state.connections, "the connection")
    (transport,) = [each.transport for each in server.server.server_state.connections]
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    with mock.patch.object(writer, "_choice", autospec=True, side_effect=writer._choice) as made:
        body = {"prompt": list(range(100, 200)), "n": 128, "stream": stream, **ECHO}
        call = Call(connection, "POST", COMPLETIONS, body)
        wait_until(transport.get_write_buffer_size, "the socket to fill")
        server.wait_for_requests(0)
        call.close()
        server.wait_for_handlers(0)
    assert made.call_count == 1


def test_a_reply_that_must_be_held_is_refused_past_a_limit(server, monkeypatch):
    monkeypatch.setattr(run, "MAX_HELD_REPLY_BYTES", 1000)
    service = Service([ServedModel(server.llm, ServerSettings())], ServerSettings())

    async def complete(n):
        body = b'{"prompt": "Hi", "max_tokens": 1, "n": %d}' % n
        job = await completions.COMPLETIONS.answer(service, body, RequestHead())
        return await run.complete(job)

    assert asyncio.run(complete(1))
    with pytest.raises(ApiError, match="larger than 1,000 bytes"):
        asyncio.run(complete(20))
