"""From bytes to a judged reply, with the times supplied by the test."""

import random

import pytest

from tests.bench.mock_server import DONE, delta, event, token, usage
from tokenmill.bench.reply import ReceivedReply
from tokenmill.bench.sse import MAX_EVENT_BYTES, EventDecoder, OversizedEventError, ServerSentEvent


def receive(*pieces):
    """Piece i arrives at time i + 1."""
    reply, decoder = ReceivedReply(sent_at=0), EventDecoder()
    for now, piece in enumerate(pieces, 1):
        for found in decoder.feed(piece):
            reply.absorb(found, now)
    for found in decoder.close():
        reply.absorb(found, len(pieces))
    reply.close()
    return reply


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_text_and_counts_do_not_depend_on_how_the_bytes_are_split(line_end):
    parts = [token("a"), b": ping\n\n", token(" é"), token(" 猫\u2028\x85"), token(" ", "length")]
    stream = b"".join(["\ufeff".encode(), *parts, usage(7, 5), DONE]).replace(b"\n", line_end)
    rng = random.Random(0)
    splits = [[], range(1, len(stream)), *([at] for at in range(1, len(stream)))]
    splits += [sorted(rng.sample(range(1, len(stream)), 30)) for _ in range(50)]
    for cuts in splits:
        reply = receive(*(stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)))
        seen = reply.error, reply.text, len(reply.output_times), reply.usage.completion_tokens
        assert seen == (None, "a é 猫\u2028\x85 ", 4, 5), cuts


def test_data_lines_are_joined_and_other_fields_are_ignored():
    stream = b"id: 1\r\nevent: x\r\ndata:a\r\ndata:  b\r\nretry: 5\r\n\r\nevent: y\n\ndata: c\n\n"
    decoder = EventDecoder()
    events = [found for byte in stream for found in decoder.feed(bytes([byte]))]
    assert events == [ServerSentEvent(b"x", b"a\n b"), ServerSentEvent(b"", b"c")]


def test_an_endless_event_is_refused():
    decoder = EventDecoder()
    with pytest.raises(OversizedEventError):
        for _ in range(17):
            decoder.feed(b"data: " + b"x" * (MAX_EVENT_BYTES // 16) + b"\n")


CALL = {"index": 0, "function": {"name": "now"}}


@pytest.mark.parametrize(
    ("pieces", "output_times"),
    [
        ([delta(role="assistant", content=""), delta(content="a"), DONE], [2]),
        ([delta(role="assistant", content=None), delta(), delta(content="a"), DONE], [3]),
        ([delta(role="assistant", content="a"), DONE], [1]),
        ([delta(role="assistant"), delta(reasoning="hm"), delta(content="a"), DONE], [2, 3]),
        ([delta(reasoning_content="hm"), delta(tool_calls=[CALL]), DONE], [1, 2]),
        ([token(""), token("é"), DONE], [1, 2]),
        ([token("a"), token("b"), token("", "length"), usage(1, 2), DONE], [1, 2]),
        ([token("a"), token("", "stop"), usage(1, 2), DONE], [1, 2]),
        ([delta(role="assistant"), delta("stop"), usage(1, 1), DONE], [2]),
        ([token("a", "stop")], [1]),
        ([token("a"), b"data: [DONE]"], [1]),
    ],
    ids=[
        "role only",
        "empty deltas",
        "role with text",
        "reasoning",
        "older reasoning and a tool call",
        "half a character",
        "an ending that is only a notice",
        "an ending that is the end-of-text token",
        "nothing but the end-of-text token",
        "no DONE",
        "no blank line at the end",
    ],
)
def test_only_chunks_with_a_token_are_timed(pieces, output_times):
    reply = receive(*pieces)
    assert (reply.error, reply.output_times) == (None, output_times)


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([], "the reply had no output"),
        ([DONE], "the reply had no output"),
        ([delta(role="assistant", content=""), delta("stop"), DONE], "the reply had no output"),
        ([token(""), usage(5, 0), DONE], "the reply had no output"),
        ([usage(5, 9), DONE], "the reply had no output"),
        ([token("a"), token("b")], "the stream was cut before its end"),
        ([token("a", "stop"), token("b", index=1)], "the stream was cut before its end"),
        ([token("a"), token("b")[:20]], "unreadable event"),
        ([b"data: [1]\n\n"], "unreadable event"),
        ([b"data: " + b'{"error":' * 100_000 + b"\n\n"], "unreadable event"),
        ([token("a"), event({"error": {"message": "no\nroom"}}), DONE], "error event: no room"),
        ([token("a"), event({"error": "no room"}), DONE], "error event: no room"),
        ([token("a"), event({"object": "error", "message": "no room"})], "error event: no room"),
        ([token("a"), b"event: error\ndata: no room\n\n", DONE], "error event: no room"),
        ([token("a", "abort"), DONE], "the server ended the reply with finish_reason 'abort'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_stream_fails_with_its_cause(pieces, cause):
    assert receive(*pieces).error.startswith(cause)
