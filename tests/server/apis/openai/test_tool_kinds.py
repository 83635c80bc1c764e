"""Custom tools, the older `functions`, `allowed_tools`, and histories that hold odd parts."""

import json

import pytest

from tests.server.replies import answer, hermes

HI = [{"role": "user", "content": "Hi"}]
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"const": 7}}}}
NOW = {"name": "now", "parameters": {"type": "object", "properties": {}}}
ADD_TOOL, NOW_TOOL = ({"type": "function", "function": each} for each in (ADD, NOW))
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ls .*"}}
SHELL = {"type": "custom", "custom": {"name": "shell", "description": "Runs.", "format": GRAMMAR}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def prompt_of(server, messages, **fields):
    reply = server.chat(messages, max_tokens=1, return_prompt_text=True, **fields).json()
    return reply["prompt_text"]


def history(result):
    call = {"id": "call_1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    calling = {"role": "assistant", "tool_calls": [call]}
    return [*HI, calling, {"role": "tool", "tool_call_id": "call_1", "content": result}]


def test_functions_are_answered_with_a_function_call(thinker):
    thinker.script(hermes("add", a=7) + hermes("now"))
    fields = {"model": "tiny", "messages": HI, "functions": [ADD, NOW]}
    with thinker.openai() as client:
        (choice,) = client.chat.completions.create(**fields).choices
        chunks = [each.choices[0] for each in client.chat.completions.create(**fields, stream=True)]
    call = choice.message.function_call
    assert (call.name, call.arguments, choice.message.tool_calls) == ("add", '{"a": 7}', None)
    pieces = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert "".join(piece.name or "" for piece in pieces) == "add"
    assert "".join(piece.arguments for piece in pieces) == call.arguments
    assert choice.finish_reason == chunks[-1].finish_reason == "function_call"


def test_function_call_forces_or_forbids(server):
    fields = {"functions": [ADD, NOW], "temperature": 0}
    (forced,) = server.chat(HI, function_call={"name": "now"}, **fields).json()["choices"]
    assert forced["message"]["function_call"]["name"] == "now"
    server.script(hermes("now"))
    assert answer(server.chat(HI, function_call="none", **fields))["text"] == hermes("now")
    assert (
        server.chat(HI, function_call={"name": "x"}, **fields).error()["param"] == "function_call"
    )
    assert server.chat(HI, tools=[NOW_TOOL], **fields).error()["param"] == "functions"


def test_a_history_of_function_calls_gives_the_prompt_of_tool_calls(thinker):
    older = [
        *HI,
        {"role": "assistant", "content": None, "function_call": {"name": "now", "arguments": "{}"}},
        {"role": "function", "name": "now", "content": "noon"},
    ]
    expected = prompt_of(thinker, history("noon"), tools=[NOW_TOOL])
    assert prompt_of(thinker, older, functions=[NOW]) == expected


@pytest.mark.parametrize("interval", [1, 100])
def test_a_custom_tool_takes_text_both_ways(thinker, interval):
    command = 'ls "a b"\n🦉'
    thinker.script(hermes("shell", input=command) + hermes("add", a=7) + hermes("shell", input=""))
    tools = [SHELL, ADD_TOOL]
    with thinker.openai() as client:
        (choice,) = client.chat.completions.create(model="tiny", messages=HI, tools=tools).choices
    first, second, third = choice.message.tool_calls
    assert (first.type, first.custom.name, first.custom.input) == ("custom", "shell", command)
    assert (second.function.arguments, third.custom.input) == ('{"a": 7}', "")

    chunks = thinker.chat(HI, tools=tools, stream=True, stream_interval=interval).events()
    deltas = [d for chunk in chunks for d in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [(d["index"], d["custom"]["input"]) for d in deltas if "custom" in d] == [
        (0, command),
        (2, ""),
    ]
    assert "".join(d["function"]["arguments"] for d in deltas if d["index"] == 1) == '{"a": 7}'

    messages = [*HI, choice.message.model_dump()]
    prompt = prompt_of(thinker, messages, tools=tools)
    assert json.dumps({"input": command}, ensure_ascii=False) in prompt
    assert "Runs." in prompt and "ls .*" in prompt
    tokenized = thinker.post("/tokenize", {"messages": messages, "tools": tools}).json()
    assert tokenized["tokens"] == thinker.tokenizer.encode(prompt, False)


def test_a_custom_tool_can_be_forced(server):
    server.script('{"input": "ls -l"}')
    choice = {"type": "custom", "custom": {"name": "shell"}}
    tools = [{"type": "custom", "custom": {"name": "shell"}}, ADD_TOOL]
    (reply,) = server.chat(HI, tools=tools, tool_choice=choice).json()["choices"]
    assert reply["message"]["tool_calls"][0]["custom"] == {"name": "shell", "input": "ls -l"}


def test_a_forced_custom_tool_keeps_to_its_grammar(server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ls -[al]"}}
    tools = [{"type": "custom", "custom": {"name": "shell", "format": grammar}}]
    choice = {"type": "custom", "custom": {"name": "shell"}}
    (reply,) = server.chat(HI, tools=tools, tool_choice=choice, temperature=0).json()["choices"]
    (call,) = reply["message"]["tool_calls"]
    assert call["custom"]["input"] in ("ls -a", "ls -l") and not reply["message"]["content"]
    events = server.chat(
        HI, tools=tools, tool_choice="required", temperature=0, stream=True
    ).events()
    last = [event for event in events if isinstance(event, dict)][-1]["choices"][0]
    assert last["delta"]["tool_calls"][0]["custom"] == call["custom"]
    assert (reply["finish_reason"], last["finish_reason"]) == ("stop", "tool_calls")


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_leaves_the_others_out(thinker, server):
    tools = [ADD_TOOL, NOW_TOOL, SHELL]
    narrowed = prompt_of(thinker, HI, tools=tools, tool_choice=allowing("auto", "now"))
    assert narrowed == prompt_of(thinker, HI, tools=[NOW_TOOL])
    fields = {"tools": tools, "parallel_tool_calls": False, "temperature": 0}
    ((name, _),) = answer(server.chat(HI, tool_choice=allowing("required", "now"), **fields))[
        "calls"
    ]
    assert name == "now"


@pytest.mark.parametrize(
    ("fields", "parameter"),
    [
        ({"tool_choice": allowing("auto", "x")}, "tool_choice.allowed_tools.tools[0]"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice.custom"),
        ({"tools": [{"type": "custom"}]}, "tools[0].custom.name"),
        (
            {"tools": [{"type": "custom", "custom": {"name": "x", "format": 1}}]},
            "tools[0].custom.format",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ],
)
def test_a_bad_tool_or_choice_is_refused_by_name(server, fields, parameter):
    assert server.chat(HI, **{"tools": [NOW_TOOL]} | fields).error()["param"] == parameter


def test_media_in_a_result_becomes_a_note(thinker):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    prompt = prompt_of(thinker, history([{"type": "text", "text": "noon"}, IMAGE, audio]))
    assert "noon\n[image left out" in prompt and "[input_audio left out" in prompt
    assert "AAAA" not in prompt


@pytest.mark.parametrize(
    "message",
    [{"refusal": "I cannot."}, {"content": [{"type": "refusal", "refusal": "I cannot."}]}],
)
def test_a_refusal_in_the_history_is_what_the_assistant_said(server, message):
    plain = prompt_of(server, [*HI, {"role": "assistant", "content": "I cannot."}, *HI])
    assert prompt_of(server, [*HI, {"role": "assistant", **message}, *HI]) == plain


@pytest.mark.parametrize("stream", [False, True])
def test_beside_a_format_the_reply_is_a_call_or_the_json(server, stream):
    fields = {"tools": [ADD_TOOL], "response_format": {"type": "json_object"}, "stream": stream}
    server.script(hermes("add", a=7))
    call = answer(server.chat(HI, **fields))
    assert (call["calls"], call["finish_reason"]) == ([("add", '{"a": 7}')], "tool_calls")
    server.script('{"sum": 7}')
    text = answer(server.chat(HI, **fields))
    assert (text["text"], text["calls"], text["finish_reason"]) == ('{"sum": 7}', [], "stop")
