"""A constraint holds on every API, whichever API its field comes from."""

import pytest

from tests.support.http_client import MESSAGES, RESPONSES

TURNS = [{"role": "user", "content": "Hi"}]
BODY = {"model": "tiny", "messages": TURNS, "input": TURNS, "max_tokens": 8, "max_output_tokens": 8}
SEVEN = {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "const": 7}}}


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("field", ["guided_choice", "response_format", "allowed_token_ids"])
def test_chats_constraints_hold_on_the_other_apis(server, path, field):
    value, expected = {
        "guided_choice": (["7"], "7"),
        "response_format": (SEVEN, "7"),
        "allowed_token_ids": (server.llm.get_tokenizer().encode("7"), "7" * 8),
    }[field]
    reply = server.post(path, BODY | {field: value}).json()
    (part,) = (reply["output"][0] if path == RESPONSES else reply)["content"]
    assert part["text"] == expected
