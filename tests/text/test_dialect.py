import json
import random

import pytest

from tests.text.constrained import can_write, random_output
from tests.text.conversations import TOOLS, WITH_CALLS, assistant, named, tool, user
from tests.text.vocabularies import template
from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.text.chat.messages import normalize_messages
from tokenmill.text.dialect import TOOL_CALL_PARSERS, Dialect

HI = [user("Hi")]
TEMPLATES = ["smollm2", "hermes", "llama3", "mistral", "alternating", "any_role"]


@pytest.fixture
def prepare(tagged, smollm2):
    def prepare(name, messages=HI, parsers=(), **options):
        source = smollm2.chat_template if name == "smollm2" else template(name)
        return Dialect(tagged, *parsers).prepare(messages, chat_template=source, **options)

    return prepare


@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("smollm2", "hermes"),
        ("hermes", "hermes"),
        ("llama3", "llama3_json"),
        ("mistral", "mistral"),
        ("any_role", "phi4_mini_json"),
    ],
)
def test_the_format_is_inferred_unless_it_is_named(name, parser, prepare):
    assert prepare(name, tools=TOOLS).tool_format is TOOL_CALL_PARSERS[parser]
    assert prepare(name, parsers=["mistral"]).tool_format is TOOL_CALL_PARSERS["mistral"]


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_known_ones(option, smollm2):
    with pytest.raises(UnsupportedError, match=r"'pythonic' is not supported\. Choose from \w+, "):
        Dialect(smollm2, **{option: "pythonic"})


def test_special_tokens_are_kept_only_for_a_parser_that_needs_one(prepare):
    assert prepare("mistral", tools=TOOLS).keep_special_tokens
    assert prepare("mistral", tools=TOOLS, tool_choice="required").keep_special_tokens
    assert not prepare("mistral", tools=TOOLS, tool_choice="none").keep_special_tokens
    assert not prepare("mistral").keep_special_tokens
    assert not prepare("hermes", tools=TOOLS).keep_special_tokens


def test_nothing_is_rewritten_that_the_template_can_show(prepare, tagged, smollm2):
    options = {"tokenize": False, "add_generation_prompt": True}
    messages, source = normalize_messages(WITH_CALLS), template("hermes")
    expected = tagged.apply_chat_template(messages, TOOLS, chat_template=source, **options)
    assert prepare("hermes", WITH_CALLS, tools=TOOLS).prompt == expected
    assert prepare("smollm2").prompt == smollm2.apply_chat_template(HI, **options)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "none", "required", named("add")], ids=str)
def test_tools_calls_and_results_reach_any_prompt_once_and_in_order(name, choice, prepare):
    prompt = prepare(name, WITH_CALLS, tools=TOOLS, tool_choice=choice).prompt
    marks = ["<add> & é", "What time", '{"a": 77}', "noon", "eighty-four", "Thanks."]
    assert [prompt.count(mark) for mark in marks] == [1] * len(marks)
    assert sorted(marks, key=prompt.index) == marks
    assert "None" not in prompt


def test_instructions_join_the_callers_system_message(prepare):
    prompt = prepare(
        "smollm2", [{"role": "system", "content": "Be brief."}, *HI], tools=TOOLS
    ).prompt
    assert prompt.startswith("<|im_start|>system\nBe brief.\n\nThese functions")
    assert prompt.count("<|im_start|>system") == 1


def test_a_mistral_result_keeps_the_id_of_its_call(prepare):
    prompt = prepare("mistral", WITH_CALLS, tools=TOOLS).prompt
    calls = json.loads(prompt.partition("[TOOL_CALLS]")[2].partition("<|im_end|>")[0])
    assert f"{calls[0]['id']}: noon" in prompt
    assert f"{calls[1]['id']}: eighty-four" in prompt


@pytest.mark.parametrize(
    ("options", "names", "counts"),
    [
        ({"tool_choice": "required"}, {"now", "add"}, {1, 2}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"now", "add"}, {1}),
        ({"tool_choice": named("add")}, {"add"}, {1}),
        ({"tool_choice": named("now")}, {"now"}, {1}),
    ],
)
def test_a_model_that_writes_at_random_still_makes_valid_calls(
    options, names, counts, prepare, compiler, tagged
):
    turn = prepare("smollm2", tools=TOOLS, constraint={"regex": "ignored"}, **options)
    matcher, rng = compiler.compile(**turn.constraint), random.Random(8)
    replies = [turn.parse(random_output(tagged, matcher, rng, 2000)) for _ in range(20)]
    calls = [call for reply in replies for call in reply.calls]
    assert {call.name for call in calls} == names
    assert {min(len(reply.calls), 2) for reply in replies} == counts
    assert not any(reply.content for reply in replies)
    for call in calls:
        valid = [{}] if call.name == "now" else [{"a": number} for number in range(100)]
        assert json.loads(call.arguments) in valid
    assert turn.names_tool == (options["tool_choice"] != "required")


def test_each_tools_references_stay_its_own(prepare, compiler, tagged):
    tools = [tool(name, x={"$ref": "#/$defs/x"}) for name in ("a", 'b"é')]
    for entry, value in zip(tools, (1, 2), strict=True):
        entry["function"]["parameters"]["$defs"] = {"x": {"const": value}}
    tools.append({"type": "function", "function": {"name": "bare"}})
    matcher = compiler.compile(**prepare("hermes", tools=tools, tool_choice="required").constraint)

    def can_call(name, arguments):
        text = json.dumps({"name": name, "arguments": arguments})
        return can_write(tagged, matcher, f"<think>Hm.</think><tool_call>{text}</tool_call>")

    assert can_call("a", {"x": 1}) and can_call('b"é', {"x": 2}) and can_call("bare", {})
    assert not can_call("a", {"x": 2}) and not can_call("bare", {"x": 1})


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool("f", a={"enum": [0] * 2_000_000})]}, "tools"),
        ({"tools": TOOLS * 513}, "tools"),
        ({"tools": [tool("cut \ud83c")]}, "tools"),
        ({"tools": ["now"]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": TOOLS * 2}, "tools[2]"),
        ({"tools": [{"function": {"name": "f", "parameters": 1}}]}, "tools[0].function.parameters"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": named("add")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": named("subtract")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
    ],
)
def test_bad_tools_are_named(options, parameter, prepare):
    with pytest.raises(VLLMValidationError) as caught:
        prepare("hermes", **options)
    assert caught.value.parameter == parameter


def test_an_empty_list_of_tools_is_none(prepare):
    assert prepare("llama3", tools=[]).prompt == prepare("llama3").prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_deferred_tool_can_be_called_but_is_not_shown(name, prepare):
    tools = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
    assert prepare(name, tools=tools).prompt == prepare(name, tools=TOOLS[:1]).prompt
    assert list(prepare(name, tools=tools, tool_choice=named("add")).offer.functions) == ["add"]


def test_results_do_not_go_under_the_tag_for_definitions(prepare):
    prompt = prepare("any_role", WITH_CALLS, tools=TOOLS).prompt
    assert "<|tool_response|>noon<|end|>" in prompt and "<|tool|>" not in prompt


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "none", "required", named("add")], ids=str)
def test_the_next_turn_begins_with_this_one_whatever_its_tool_choice(name, choice, prepare):
    first = [{"role": "system", "content": "Be brief."}, WITH_CALLS[0]]
    before = prepare(name, first, tools=TOOLS, tool_choice=choice).prompt
    after = prepare(name, first + WITH_CALLS[1:4], tools=TOOLS).prompt
    assert after.startswith(before[: before.index("7 more?")])
    assert after.startswith(before) or choice != "auto"


ADD = '{"name": "add", "arguments": {"a": 7}}'


@pytest.mark.parametrize(
    ("name", "parser", "call"),
    [
        ("smollm2", None, f"<tool_call>\n{ADD}\n</tool_call>"),
        ("hermes", None, f"<think>Hm.</think>\n<tool_call>{ADD}</tool_call>"),
        ("llama3", None, ADD.replace("arguments", "parameters")),
        ("mistral", None, f"[TOOL_CALLS][{ADD}]"),
        ("mistral", None, '[TOOL_CALLS]add[ARGS]{"a": 7}'),
        ("any_role", None, f"<|tool_call|>[{ADD}]<|/tool_call|>"),
        ("any_role", None, f"functools[{ADD}]"),
        ("hermes", "granite", f"<|tool_call|>[{ADD}]"),
    ],
)
def test_beside_a_format_the_reply_is_a_call_or_the_json(
    name, parser, call, prepare, compiler, tagged
):
    schema = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
    turn = prepare(name, parsers=[parser], tools=TOOLS, constraint={"json": schema})
    matcher, answer = compiler.compile(**turn.constraint), '{"note": "<tool_call>{}"}'
    texts = [call, answer, call.replace("add", "sub"), "Words.", '{"other": 1}', answer + call]
    assert [text for text in texts if can_write(tagged, matcher, text)] == [call, answer]
    assert [(it.name, it.arguments) for it in turn.parse(call).calls] == [("add", '{"a": 7}')]
    quoting = json.dumps({"note": call, "inner": json.loads(ADD)})
    assert (turn.parse(quoting).content, turn.parse(quoting).calls) == (quoting, [])


def test_a_tool_is_held_to_what_no_grammar_can_say(prepare, compiler, tagged):
    odd = tool("odd", a={"type": "string", "pattern": r"(a)\1"}, b={"uniqueItems": True})
    turn = prepare("smollm2", tools=[*TOOLS, odd], tool_choice="required")
    matcher = compiler.compile(**turn.constraint)
    given = [{"a": "aa", "b": [1, 2]}, {"a": "ab", "b": [1, 2]}, {"a": "aa", "b": [1, 1]}]
    texts = [json.dumps([{"name": "odd", "arguments": each}]) for each in given]
    assert [can_write(tagged, matcher, text) for text in texts] == [True, False, False]


def test_a_broken_schema_is_refused_by_name_only_if_calls_are_held_to_it(prepare):
    odd = tool("odd", a={"type": "float"})
    assert prepare("smollm2", tools=[odd]).constraint is None
    with pytest.raises(VLLMValidationError, match="tool 'odd' cannot be enforced: type cannot be"):
        prepare("smollm2", tools=[odd], tool_choice="required")


def continuing(text):
    messages = [*HI, assistant(text)]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("name", "options", "reasoning"),
    [
        ("smollm2", {"messages": [user("<think>")]}, None),
        ("smollm2", {"parsers": [None, "qwen3"]}, "optional"),
        ("smollm2", {"parsers": [None, "deepseek_r1"]}, "started"),
        ("hermes", {"messages": [user("What is <think>")]}, "optional"),
        ("hermes", {"template_kwargs": {"opens_thought": True}}, "started"),
        ("hermes", {"template_kwargs": {"enable_thinking": False}}, None),
        ("hermes", continuing("<think>Hm, "), "started"),
        ("hermes", continuing("<think>Hm.</think>It is"), None),
        ("hermes", continuing("It is"), None),
    ],
)
def test_the_prompt_decides_whether_a_thought_comes_first(name, options, reasoning, prepare):
    turn = prepare(name, constraint={"json_object": True}, **options)
    assert turn.reasoning == turn.constraint.get("reasoning") == reasoning
    assert prepare(name, **options).constraint is None


@pytest.mark.parametrize(
    ("thought", "answer"),
    [("<think>Let me see.</think>", "\n\nFour."), ("<think>Cut off", ""), ("", "No </think>.")],
)
def test_reasoning_tokens_are_counted(thought, answer, prepare, tagged):
    ids = tagged.encode(thought + answer)
    assert prepare("hermes").count_reasoning_tokens(ids) == len(tagged.encode(thought))
    assert prepare("smollm2").count_reasoning_tokens(ids) == 0
