"""/v1/responses, through the official SDK and against its types."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server import scripts
from tests.server.replies import answer, hermes
from tests.server.scripts import EVERY_KIND, THOUGHT, Trip, fail_after, prompt_of
from tests.support.http_client import RESPONSES

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", **tool["function"]} for tool in scripts.CHAT_TOOLS]
either_way = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def post(server, headers=None, **fields):
    return server.post(RESPONSES, {"input": "Hi", **fields}, headers)


def checked_events(call):
    events = call.named_events()
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[0]["response"]["output"] == []
    return events


def respond(server, stream, **fields):
    """The whole response. Of a stream, it must be what the events added up to."""
    call = post(server, stream=stream, **fields)
    if not stream:
        return Response.model_validate_json(call.body, strict=True)
    *events, last = checked_events(call)
    response = last["response"]
    assert last["type"] == f"response.{response['status']}"
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == response["output"]
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item.get("input")
        if item["type"] != "tool_search_call":  # Its arguments are an object, and have no deltas.
            assert "".join(event.get("delta", "") for event in own) == item.get("arguments", text)
    return Response.model_validate(response)


def outline(response):
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


@either_way
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 3, "top_p": 0.9, "top_k": 50}])
def test_the_answer_is_that_of_chat(server, stream, sampling):
    chat = server.chat("Hi", max_tokens=12, ignore_eos=True, **sampling).json()
    response = respond(server, stream, max_output_tokens=12, ignore_eos=True, **sampling)
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    usage, num_prompt = response.usage, chat["usage"]["prompt_tokens"]
    assert (usage.input_tokens, usage.output_tokens) == (num_prompt, 12)
    assert usage.total_tokens == num_prompt + 12
    assert usage.input_tokens_details.cached_tokens == (num_prompt - 1) // 16 * 16 > 0


@either_way
def test_thoughts_texts_and_calls_are_items_in_order(thinker, stream):
    thinker.script(EVERY_KIND)
    response = respond(thinker, stream, tools=TOOLS)
    assert outline(response) == [
        ("reasoning", "Hmm, well."),
        ("message", "Let me see: 🦉."),
        ("now", "{}"),
        ("add", '{"a": 7}'),
        ("message", "\nDone."),
    ]
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert len({item.id for item in response.output}) == 5
    details = response.usage.output_tokens_details
    assert details.reasoning_tokens == len(thinker.tokenizer.encode(THOUGHT))
    single = respond(thinker, stream, tools=TOOLS, parallel_tool_calls=False)
    assert [item.name for item in single.output if item.type == "function_call"] == ["now"]
    unparsed = respond(thinker, stream, tools=TOOLS, tool_choice="none")
    assert hermes("now") in unparsed.output_text


def test_the_order_of_events(thinker):
    thinker.script(f"{THOUGHT}Yes{hermes('now')}")
    kinds = [event["type"] for event in checked_events(post(thinker, stream=True, tools=TOOLS))]
    assert " ".join(kind.removeprefix("response.") for kind, _ in itertools.groupby(kinds)) == (
        "created in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.done "
        "content_part.done output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done "
        "content_part.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.done "
        "output_item.done completed"
    )


@either_way
def test_only_the_item_that_was_cut_off_is_incomplete(thinker, stream):
    thinker.script(EVERY_KIND)
    cut = len(thinker.tokenizer.encode(EVERY_KIND[: EVERY_KIND.index("7")]))
    response = respond(thinker, stream, tools=TOOLS, max_output_tokens=cut)
    assert [item.status for item in response.output] == ["completed"] * 3 + ["incomplete"]
    assert outline(response)[-1] == ("add", '{"a": ')


@either_way
def test_an_empty_answer_is_an_empty_message(server, stream):
    server.script("")
    assert outline(respond(server, stream)) == [("message", "")]


def test_a_history_gives_the_prompt_that_chat_gives(thinker):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"role": "user", "content": parts("input_text", "What is", "the sum?")},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Two calls.")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "Let me see.")},
        {"type": "function_call", "call_id": "c1", "name": "now", "arguments": "{}"},
        {"type": "function_call", "call_id": "c2", "name": "add", "arguments": '{"a": 7}'},
        {"type": "function_call_output", "call_id": "c1", "output": "noon"},
        {"type": "function_call_output", "call_id": "c2", "output": parts("input_text", "19")},
        {"role": "user", "content": "Thanks."},
    ]
    ours = {"input": items, "instructions": "Be brief.", "reasoning": {"effort": "low"}}
    chats = {"tools": scripts.CHAT_TOOLS, "reasoning_effort": "low", "max_tokens": 1}
    prompt = prompt_of(thinker, lambda: post(thinker, tools=TOOLS, max_output_tokens=1, **ours))
    assert prompt == prompt_of(thinker, lambda: thinker.chat(scripts.CHAT_HISTORY, **chats))
    assert all(word in prompt for word in ("Two calls.", "c2", "Adds.", "True low"))


def test_the_sdks_stream_helper_and_its_output_as_the_next_input(thinker):
    thinker.script(EVERY_KIND)
    with thinker.openai() as client:
        with client.responses.stream(model="tiny", input="Hi", tools=TOOLS) as stream:
            texts = [e.delta for e in stream if e.type == "response.output_text.delta"]
            first = stream.get_final_response()
        assert "".join(texts) == first.output_text == "Let me see: 🦉.\nDone."
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "19"}
            for item in first.output
            if item.type == "function_call"
        ]
        thinker.script("It is 19.")
        history = [{"role": "user", "content": "Hi"}, *first.output, *results]
        second = client.responses.create(model="tiny", input=history, tools=TOOLS)
    assert second.output_text == "It is 19."


def test_parse_gives_the_model_that_was_asked_for(server):
    fields = {"model": "tiny", "input": "Plan a trip.", "temperature": 0, "text_format": Trip}
    with server.openai() as client:
        plain = client.responses.parse(**fields).output_parsed
        with client.responses.stream(**fields) as stream:
            assert stream.get_final_response().output_parsed == plain
    assert isinstance(plain, Trip)


@either_way
def test_json_object(server, stream):
    chat = {"response_format": {"type": "json_object"}, "max_tokens": 8}
    ours = {"text": {"format": {"type": "json_object"}}, "max_output_tokens": 8}
    text = respond(server, stream, temperature=0, **ours).output_text
    assert text.startswith("{") and text == answer(server.chat("Hi", temperature=0, **chat))["text"]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "Trip"}], ids=str)
def test_a_call_can_be_forced(server, choice):
    fields = {"model": "tiny", "input": "Hi", "temperature": 0, "parallel_tool_calls": False}
    with server.openai() as client:
        tools = [openai.pydantic_function_tool(Trip)]
        (call,) = client.responses.parse(tools=tools, tool_choice=choice, **fields).output
    assert isinstance(call.parsed_arguments, Trip)


def test_the_response_repeats_the_request(server):
    fields = {"instructions": "Be brief.", "metadata": {"job": "7"}, "max_output_tokens": 1}
    fields |= {"temperature": 0.5, "tool_choice": "none", "parallel_tool_calls": False}
    ignored = {"store": False, "include": ["reasoning.encrypted_content"], "background": False}
    response = post(server, {"X-Request-Id": "mine"}, tools=[], **ignored, **fields).json()
    assert response.items() >= (fields | {"id": "resp_mine", "store": False}).items()


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
BAD_FORMAT = {"format": {"type": "json_schema", "name": "x", "schema": scripts.BAD_SCHEMA}}
BAD_TOOL = {"type": "function", "name": "x", "parameters": scripts.BAD_SCHEMA}


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"top_logprobs": 2}, "top_logprobs", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "not supported"),
        ({"reasoning": {"experimental": {"a": 1}}}, "reasoning.experimental", "not supported"),
        ({"tools": [{"type": "shell"}]}, "tools[0].type", "'shell' is not supported"),
        ({"tools": [{"type": "mcp"}], "tool_choice": "required"}, "tool_choice", "forces 'mcp'"),
        ({"tools": [{"type": "namespace", "name": "x" * 257}]}, "tools[0].name", "at most 256"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "forces 'mcp'"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id", "missing"),
        (
            {"input": [{"role": "user", "content": [IMAGE]}]},
            "input[0].content[0].type",
            "'input_image' is not supported",
        ),
        ({"input": [{"role": "user"}]}, "input[0].content", "missing"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].output", "missing"),
        ({"input": []}, "input", "length"),
        ({"input": "word " * 3000}, "input", "maximum context length"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"temperature": 3}, "temperature", "[0, 2]"),
        ({"text": BAD_FORMAT}, "text.format", "[a-"),
        ({"tools": [BAD_TOOL], "tool_choice": "required"}, "tools", "[a-"),
        ({"tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "not in tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_before_any_stream_begins(server, fields, parameter, words):
    error = post(server, stream=True, **fields).error()
    assert error["param"] == parameter and words in error["message"]


def test_a_silent_stream_repeats_an_event_and_not_a_comment(start_server):
    server = start_server(sse_keep_alive_interval=0.01)
    server.runner.hold()
    call = post(server, stream=True, max_output_tokens=1)
    lines = iter(call.response.readline, b"")
    next(line for line in lines if line.startswith(b"event: response.in_progress"))
    names = [next(line for line in lines if line.startswith((b"event", b":"))) for _ in range(2)]
    assert names == [b"event: response.in_progress\n"] * 2
    call.close()


def test_a_wrong_key_or_model(start_server):
    server = start_server(api_key=["secret"])
    with server.openai("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.responses.create(model="tiny", input="Hi")
    with server.openai("secret") as client, pytest.raises(openai.NotFoundError):
        client.responses.create(model="other", input="Hi")


@pytest.mark.parametrize("num_steps", [0, 3])
def test_a_failing_engine_ends_the_stream_with_an_error(start_server, num_steps):
    server = start_server()
    call = fail_after(server, num_steps, lambda: post(server, stream=True, ignore_eos=True))
    *_, error, failed = checked_events(call)
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert error["code"] == failed["response"]["error"]["code"] == "server_error"
    assert "planted" not in error["message"]


def test_the_sdk_raises_for_an_error_in_mid_stream(server):
    server.script("Not JSON")
    with server.openai() as client, pytest.raises(openai.APIError, match="schema or grammar"):
        text = {"format": {"type": "json_object"}}
        list(client.responses.create(model="tiny", input="Hi", text=text, stream=True))
