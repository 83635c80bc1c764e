"""A call to a strict tool is valid or an error, on every API. Scripts ignore masks."""

import pytest

from tests.server.replies import hermes
from tests.support.http_client import CHAT, MESSAGES, RESPONSES

TURNS = [{"role": "user", "content": "Hi"}]
COLOR = {"type": "object", "properties": {"color": {"type": "string"}}, "required": ["color"]}


def post(server, path, strict, **fields):
    function = {"name": "paint", "parameters": COLOR} | strict
    body = {
        CHAT: {"messages": TURNS, "tools": [{"type": "function", "function": function}]},
        RESPONSES: {"input": TURNS, "tools": [{"type": "function", **function}]},
        MESSAGES: {
            "messages": TURNS,
            "tools": [{"name": "paint", "input_schema": COLOR} | strict],
            "max_tokens": 200,
        },
    }[path]
    return server.post(path, {"model": "tiny", **body, **fields})


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("Just words.", True),
        ("Sure." + hermes("paint", color="crimson"), True),
        (hermes("paint", shade=7), False),
    ],
)
def test_only_a_strict_tool_is_held_under_auto(server, path, text, is_valid):
    server.script(text)
    for loose in ({}, {"strict": False}):
        assert post(server, path, loose).status == 200
    reply = post(server, path, {"strict": True})
    assert reply.status == (200 if is_valid else 400)
    assert (b"crimson" in reply.body) == ("crimson" in text)
    last = post(server, path, {"strict": True}, stream=True).body.decode().rstrip()
    assert ("could not be kept within" in last) != is_valid


def test_a_strict_call_that_is_cut_off_is_no_error(server):
    server.script(text := hermes("paint", color="crimson"))
    cut = len(server.tokenizer.encode(text[: text.index("crimson")]))
    (choice,) = post(server, CHAT, {"strict": True}, max_tokens=cut).json()["choices"]
    assert choice["finish_reason"] == "length"
