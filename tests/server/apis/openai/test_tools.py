"""Tool calls and reasoning. The model's text is scripted, except where a grammar forces it."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.server.replies import answer, answers, hermes
from tests.support.live_server import live_server
from tests.support.real_models import SMOLLM2_135M
from tokenmill.config import EngineArgs
from tokenmill.loading import load_model

either_way = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


class GetTime(pydantic.BaseModel):
    """Tells the time in a zone."""

    zone: Literal["UTC", "Asia/Tokyo", "Europe/Paris"]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


GET_TIME = openai.pydantic_function_tool(GetTime, name="get_time")
TOOLS = [tool("now"), tool("add", a={"type": "integer"})]
TWO_CALLS = f"Let me see.{hermes('now')}\n{hermes('add', a=7)}"
QUESTION = [{"role": "user", "content": "What time is it in Tokyo?"}]


@either_way
def test_parallel_calls(server, stream):
    server.script(TWO_CALLS)
    choice = answer(server.chat("Hi", tools=TOOLS, stream=stream))
    assert choice["calls"] == [("now", "{}"), ("add", '{"a": 7}')]
    assert (choice["text"], choice["finish_reason"]) == ("Let me see.", "tool_calls")
    only = answer(server.chat("Hi", tools=TOOLS, stream=stream, parallel_tool_calls=False))
    assert only["calls"] == [("now", "{}")]


@either_way
def test_a_call_that_is_cut_off_ends_with_length(server, stream):
    server.script(TWO_CALLS)
    cut = len(server.tokenizer.encode(TWO_CALLS[: TWO_CALLS.index("7")]))
    choice = answer(server.chat("Hi", tools=TOOLS, stream=stream, max_tokens=cut))
    assert (choice["finish_reason"], choice["calls"][1]) == ("length", ("add", '{"a": '))


def test_content_is_null_beside_calls_and_the_key_absent_without_them(server):
    server.script(hermes("now"), "No need.")
    first, second = server.chat("Hi", tools=TOOLS, n=2, seed=0).json()["choices"]
    assert first["message"]["content"] is None and first["message"]["tool_calls"]
    assert second["message"]["content"] == "No need." and "tool_calls" not in second["message"]
    assert second["finish_reason"] == "stop"


def test_choices_share_no_parser(server):
    server.script(*(hermes("get_time", zone=zone) for zone in ("UTC", "Asia/Tokyo")), "No idea.")
    singly = [answer(server.chat(QUESTION, tools=[GET_TIME], seed=seed)) for seed in range(3)]
    assert [len(choice["calls"]) for choice in singly] == [1, 1, 0]
    assert answers(server.chat(QUESTION, tools=[GET_TIME], n=3, seed=0, stream=True)) == singly


@pytest.mark.parametrize("interval", [1, 7, 1000])
def test_the_clients_stream_helper_rebuilds_calls_however_they_are_chunked(start_server, interval):
    server = start_server(stream_interval=interval)
    server.script(hermes("get_time", zone="UTC") + hermes("get_time", zone="Asia/Tokyo"))
    with (
        server.openai() as client,
        client.chat.completions.stream(model="tiny", messages=QUESTION, tools=[GET_TIME]) as stream,
    ):
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.parsed_arguments.zone for call in calls] == ["UTC", "Asia/Tokyo"]
    assert len({call.id for call in calls}) == 2


def test_none_parses_nothing_and_shows_the_tools_unless_told_not_to(server, start_server):
    def outcome(server):
        server.script(hermes("now"))
        reply = server.chat("Hi", tools=TOOLS, tool_choice="none", return_token_ids=True).json()
        shown = '"add"' in server.tokenizer.decode(reply["prompt_token_ids"])
        return shown, reply["choices"][0]["message"]["content"]

    assert outcome(server) == (True, hermes("now"))
    assert outcome(start_server(exclude_tools_when_tool_choice_none=True)) == (False, hermes("now"))


def test_the_flag_names_the_format(start_server):
    server = start_server(tool_call_parser="llama3_json")
    server.script('{"name": "add", "parameters": {"a": 7}}')
    assert answer(server.chat("Hi", tools=TOOLS))["calls"] == [("add", '{"a": 7}')]


def test_a_forced_tools_bad_schema_is_blamed_on_tools(server):
    broken = tool("find", text={"type": "string", "pattern": "[a-"})
    assert server.chat("Hi", tools=[broken], tool_choice="required").error()["param"] == "tools"


def test_reasoning(start_server):
    server = start_server(reasoning_parser="qwen3")
    thought = "<think>Hmm, well.</think>"
    server.script(f"{thought}\n\nyes", f"{thought}{hermes('now')}", f"{thought}maybe")
    for stream in (False, True):
        said, called = answers(server.chat("Hi", tools=TOOLS, n=2, seed=0, stream=stream))
        assert (said["reasoning"], said["text"]) == ("Hmm, well.", "yes")
        assert (called["reasoning"], called["calls"]) == ("Hmm, well.", [("now", "{}")])
        hidden = answer(server.chat("Hi", seed=0, include_reasoning=False, stream=stream))
        assert (hidden["reasoning"], hidden["text"]) == ("", "yes")

    details = server.chat("Hi", seed=0).json()["usage"]["completion_tokens_details"]
    assert details == {"reasoning_tokens": len(server.tokenizer.encode(thought))}
    (unfinished,) = server.chat("Hi", seed=0, max_tokens=5).json()["choices"]
    assert unfinished["message"]["content"] is None and unfinished["message"]["reasoning"]

    constrained = answer(server.chat("Hi", seed=2, guided_choice=["maybe"]))
    assert (constrained["reasoning"], constrained["text"]) == ("Hmm, well.", "maybe")
    assert "grammar" in server.chat("Hi", seed=2, guided_choice=["never"]).error()["message"]


@pytest.fixture(scope="module")
def real_client():
    model = load_model(EngineArgs(SMOLLM2_135M, max_model_len=1024))
    with live_server(model) as server, server.openai() as client:
        yield client
    model.close()


@pytest.mark.parametrize(
    ("tool_choice", "finish_reason"),
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "get_time"}}, "stop")],
    ids=["required", "named"],
)
def test_calls_are_forced_on_a_real_model_whose_template_knows_no_tools(
    real_client, tool_choice, finish_reason
):
    fields = {"model": "tiny", "messages": QUESTION, "temperature": 0, "max_tokens": 100}
    fields |= {"tools": [GET_TIME], "tool_choice": tool_choice, "parallel_tool_calls": False}
    plain = real_client.chat.completions.parse(**fields)
    with real_client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    (call,), (streamed_call,) = (reply.choices[0].message.tool_calls for reply in (plain, streamed))
    assert isinstance(call.function.parsed_arguments, GetTime)
    assert call.function.arguments == streamed_call.function.arguments
    assert plain.choices[0].finish_reason == streamed.choices[0].finish_reason == finish_reason


def test_a_real_model_answers_from_a_tools_result(real_client):
    function = {"name": "get_time", "arguments": '{"zone": "Asia/Tokyo"}'}
    messages = [
        *QUESTION,
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "It is 11:47 in Tokyo."},
    ]
    reply = real_client.chat.completions.create(
        model="tiny",
        messages=messages,
        temperature=0,
        extra_body={"guided_regex": r"It is \d\d:\d\d"},
    )
    assert reply.choices[0].message.content == "It is 11:47"
