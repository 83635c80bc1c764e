"""The tiny model's weights are random, so anything valid here is the grammar's doing."""

import json
import re
from typing import Literal

import pydantic
import pytest

from tests.server.replies import answer, answers

SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"enum": ["S", "M"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["size", "count"],
    "additionalProperties": False,
}
AS_FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}


class Order(pydantic.BaseModel, extra="forbid"):
    size: Literal["S", "M"]
    count: int = pydantic.Field(ge=0, le=9)


@pytest.mark.parametrize("route", ["chat", "complete"])
@pytest.mark.parametrize(
    ("constraint", "is_valid"),
    [
        ({"response_format": AS_FORMAT}, Order.model_validate_json),
        ({"structured_outputs": {"json": SCHEMA}}, Order.model_validate_json),
        ({"guided_json": json.dumps(SCHEMA)}, Order.model_validate_json),
        (
            {"structured_outputs": {"regex": "[a-c]{3}-[0-9]"}},
            re.compile("[a-c]{3}-[0-9]").fullmatch,
        ),
        ({"guided_regex": "[a-c]{3}-[0-9]"}, re.compile("[a-c]{3}-[0-9]").fullmatch),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, re.compile("yes|no").fullmatch),
        ({"guided_choice": ["yes", "no"]}, re.compile("yes|no").fullmatch),
        ({"structured_outputs": {"grammar": 'start: "a" "b"? "!"'}}, re.compile("ab?!").fullmatch),
        ({"guided_grammar": 'root ::= "a" "b"? "!"'}, re.compile("ab?!").fullmatch),
    ],
)
def test_every_form_constrains_every_choice(server, route, constraint, is_valid):
    fields = {"n": 3, "seed": 1, "max_tokens": 300, **constraint}
    plain = answers(getattr(server, route)("Go", **fields))
    assert all(choice["finish_reason"] == "stop" and is_valid(choice["text"]) for choice in plain)
    assert answers(getattr(server, route)("Go", stream=True, **fields)) == plain


def test_json_object_starts_an_object_and_text_constrains_nothing(server):
    def text(**fields):
        return answer(server.chat("Go", seed=1, max_tokens=5, **fields))["text"]

    assert text(response_format={"type": "json_object"}).startswith("{")
    assert text(response_format={"type": "text"}) == text() and not text().startswith("{")


def test_options_of_structured_outputs_apply_to_a_response_format(server):
    fields = {"response_format": AS_FORMAT, "structured_outputs": {"disable_any_whitespace": True}}
    for choice in answers(server.chat("Go", n=4, seed=1, **fields)):
        assert re.fullmatch(
            r'\{("size":"[SM]","count":\d|"count":\d,"size":"[SM]")\}', choice["text"]
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_structural_tag_is_enforced_and_a_breach_is_an_error(server, stream):
    structure = {"begin": "<order>", "schema": SCHEMA, "end": "</order>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<order>"]}
    valid = 'Sure: <order>{"size":"S","count":1}</order>'
    server.script(valid, "Sure: <order>nonsense</order>")
    assert answer(server.chat("Go", response_format=tag, seed=0, stream=stream))["text"] == valid
    breach = server.chat("Go", response_format=tag, seed=1, stream=stream)
    assert "grammar" in (breach.events()[-1]["error"] if stream else breach.error())["message"]


def test_no_end_token_or_stop_can_cut_a_value_short(server):
    eager = {"logit_bias": {str(server.tokenizer.eos_token_id): 100}, "stop": ["Observation:"]}
    choice = answer(server.chat("Go", response_format=AS_FORMAT, seed=1, **eager))
    assert choice["finish_reason"] == "stop" and Order.model_validate_json(choice["text"])
    cut = server.chat("Go", response_format=AS_FORMAT, seed=1, stop=[","])
    assert cut.error()["param"] == "stop"


def test_the_official_client_parses_plain_and_streamed_replies(server):
    messages = [{"role": "user", "content": "Order something."}]
    fields = {"model": "tiny", "messages": messages, "response_format": Order, "seed": 2}
    with server.openai() as client:
        plain = client.chat.completions.parse(**fields).choices[0].message.parsed
        with client.chat.completions.stream(**fields) as stream:
            streamed = stream.get_final_completion().choices[0].message.parsed
    assert isinstance(plain, Order) and plain == streamed
