import random

import pytest

from tests.support.fuzz import examples
from tests.text.conversations import TOOLS, named, user
from tests.text.vocabularies import template
from tokenmill.text.dialect import Dialect
from tokenmill.text.reply.parser import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    ReasoningDelta,
    Reply,
    ReplyParser,
    ReplyWriter,
)

NOW = '{"name": "now", "arguments": {}}'
ADD = '{"name": "add", "arguments": {"a": 7}}'
BOTH = [("now", "{}"), ("add", '{"a": 7}')]
TRICKY = r'{"a": "} ] \" \\", "b": ["</tool_call>", {"c": "🦉"}]}'

SETUPS = {
    "hermes": ("hermes", {}),
    "llama3": ("llama3", {}),
    "mistral": ("mistral", {}),
    "phi": ("any_role", {}),
    "format": ("hermes", {"constraint": {"json_object": True}}),
    "none": ("hermes", {"tool_choice": "none"}),
    "required": ("alternating", {"tool_choice": "required"}),
    "named": ("alternating", {"tool_choice": named("add")}),
    "single": ("hermes", {"parallel_tool_calls": False}),
    "opened": ("hermes", {"template_kwargs": {"opens_thought": True}}),
}


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def only_content(setup, text):
    return setup, text, "", text, []


# The setup, the model's text, and its reasoning, content and calls.
CASES = [
    ("hermes", hermes(NOW, ADD) + "\n", "", "", BOTH),
    ("hermes", f"\n<tool_call>[{NOW}, {ADD}]</tool_call>", "", "", BOTH),
    ("hermes", f"Let me see. {hermes(ADD)} Done.", "", "Let me see.  Done.", BOTH[1:]),
    ("hermes", hermes(f'{{"name":"add","arguments":{TRICKY}}}'), "", "", [("add", TRICKY)]),
    ("hermes", hermes('{"arguments": {"a": 7}, "id": 1, "name": "add"}'), "", "", BOTH[1:]),
    (
        "hermes",
        hermes('{"name": "now"}', '{"name": "now", "arguments": null}'),
        "",
        "",
        BOTH[:1] * 2,
    ),
    ("hermes", hermes(r'{"name": "add", "arguments": "{\"a\": 7}"}'), "", "", BOTH[1:]),
    ("hermes", hermes(NOW + "}", ADD[:-1]), "", "", BOTH),
    ("hermes", f"<tool_call>{NOW}<tool_call>{ADD}</tool_", "", "", BOTH),
    ("hermes", f"<tool_call>{ADD[:-3]}", "", "", [("add", '{"a": ')]),
    (
        "hermes",
        f"<think>\nHm {hermes(NOW)}</think>\n\n{hermes(ADD)}",
        f"\nHm {hermes(NOW)}",
        "",
        BOTH[1:],
    ),
    ("hermes", "\n<think>Hm.</think>\n\nFour. <think>", "Hm.", "Four. <think>", []),
    ("hermes", "<think>Cut </thi", "Cut </thi", "", []),
    only_content("hermes", " \n"),
    only_content("hermes", " 1 < 2 <tool <thin <tool_cal"),
    only_content("hermes", "Write <tool_call> and </tool_call> around it."),
    only_content("hermes", hermes('{"name": 7}', '{"name": "\\ud83c"}', '{"nom": "now"}')),
    only_content("hermes", '<tool_call>{"name": "no'),
    only_content("none", hermes(NOW)),
    ("single", hermes(ADD, NOW), "", "", BOTH[1:]),
    ("opened", "Hm.\n</think>\n\nFour.", "Hm.\n", "Four.", []),
    ("opened", "<think>Hm.</think>Four.", "Hm.", "Four.", []),
    ("opened", "Hm, four", "Hm, four", "", []),
    (
        "llama3",
        '{"name": "now", "parameters": {}}; {"name": "add", "parameters": {"a": 7}}',
        "",
        "",
        BOTH,
    ),
    ("llama3", f'<|python_tag|>{{"type": "function", {ADD[1:]}\nDone.', "", "Done.", BOTH[1:]),
    only_content("llama3", ' {"name": "Ada", "parameters": {}}'),
    ("llama3", f"Let me check.\n{ADD}", "", "Let me check.\n", BOTH[1:]),
    ("llama3", f'f() {{ "a" }} {{x {NOW} or<|python_tag|>{ADD}', "", 'f() { "a" } {x or', BOTH),
    only_content("llama3", f'{{"name": "Ada", "likes": {ADD}}} {{"example": {NOW}}}'),
    ("phi", f"<|tool_call|>[{NOW}, {ADD}]<|/tool_call|>", "", "", BOTH),
    ("phi", f"So: functools[{NOW}, {ADD}]", "", "So: ", BOTH),
    ("phi", hermes(NOW, ADD), "", "", BOTH),
    only_content("phi", "import functools\nfunctools[0] <|tool"),
    ("format", hermes(NOW, ADD), "", "", BOTH),
    only_content("format", f'{{"a": "{hermes(NOW)}"}}'),
    only_content("llama3", '{"age": 7} or so'),
    only_content("llama3", "<think>Not for this model.</think>"),
    ("mistral", f"[TOOL_CALLS] [{NOW}, {ADD}]", "", "", BOTH),
    ("mistral", 'So:[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]add{"a": 7}', "", "So:", BOTH),
    ("mistral", '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 7}', "", "", BOTH[1:]),
    only_content("mistral", "[1] [TOOL_CALLS] are neat [TOOL"),
    ("required", f"<think>Hm.</think>\n[{NOW}, {ADD}]", "Hm.", "", BOTH),
    ("required", f"[{NOW}, {ADD[:12]}", "", "", BOTH[:1]),
    ("named", '<think>Hm.</think>\n{"a": 7}', "Hm.", "", BOTH[1:]),
    ("named", "<think>Hm", "Hm", "", []),
]


@pytest.fixture(scope="module")
def turns(sentencepiece):
    usual, thinking = Dialect(sentencepiece), Dialect(sentencepiece, reasoning_parser="qwen3")
    return {
        setup: (thinking if setup in ("required", "named") else usual).prepare(
            [user("Hi")], tools=TOOLS, chat_template=template(name), **options
        )
        for setup, (name, options) in SETUPS.items()
    }


def summary(reply):
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]


def streamed(turn, chunks):
    parser = turn.new_parser()
    deltas = [delta for chunk in chunks for delta in parser.feed(chunk)] + parser.finish()
    num_calls = 0
    for delta in deltas:
        num_calls += isinstance(delta, CallStart)
        assert getattr(delta, "index", num_calls - 1) == num_calls - 1
        assert isinstance(delta, CallStart) or delta.text
    reply = Reply.of(deltas)
    assert parser.num_calls == num_calls == len({call.id for call in reply.calls})
    return summary(reply)


@pytest.mark.parametrize(("setup", "text", "reasoning", "content", "calls"), CASES)
def test_a_reply_parses_alike_wherever_it_is_split(setup, text, reasoning, content, calls, turns):
    expected = (reasoning, content, calls)
    assert summary(turns[setup].parse(text)) == expected
    assert streamed(turns[setup], text) == expected
    for cut in range(len(text) + 1):
        assert streamed(turns[setup], [text[:cut], "", text[cut:]]) == expected


def garbled(rng):
    """Whole replies and cuttings of them, run together."""
    text = ""
    for _, sample, *_ in rng.choices(CASES, k=rng.randint(1, 4)):
        start, end = sorted(rng.choices(range(len(sample) + 1), k=2))
        text += rng.choice([sample, sample[:end], sample[start:], sample[:start] + sample[end:]])
    return text


@pytest.mark.fuzz
@pytest.mark.parametrize("setup", SETUPS)
def test_any_text_split_anyhow_streams_as_it_parses_whole(setup, turns):
    turn, rng = turns[setup], random.Random(7)
    num_with_calls = 0
    for _ in range(examples(250)):
        text = garbled(rng)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 60])))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        reasoning, content, calls = summary(turn.parse(text))
        assert streamed(turn, chunks) == (reasoning, content, calls), chunks
        if not calls and setup not in ("required", "opened") and "<think>" not in text:
            assert content == text
        num_with_calls += bool(calls)
    assert (num_with_calls > 0) == (setup != "none")


def test_text_is_released_as_soon_as_it_is_certain(turns):
    parser = turns["hermes"].new_parser()
    assert parser.feed("<think>Hm </") == [ReasoningDelta("Hm ")]
    assert parser.feed("think>So <to") == [ContentDelta("So ")]
    assert parser.feed('ol_call>{"name": "add", ') == []
    start, arguments = parser.feed('"arguments": {"a": "lo')
    assert (start.index, start.name, arguments) == (0, "add", ArgumentsDelta(0, '{"a": "lo'))
    assert parser.feed("ng") == [ArgumentsDelta(0, "ng")]


def test_deep_nesting_is_no_harder_than_any_other_text(turns):
    arguments = '{"a": ' + "[" * 5000 + "]" * 5000 + "}"
    reply = turns["hermes"].parse(hermes(f'{{"name": "add", "arguments": {arguments}}}'))
    assert reply.calls[0].arguments == arguments


def test_a_call_is_checked_as_soon_as_something_follows_it():
    def read(reader, reply):
        for name in "first", "second":
            reply.start_call(name)
            reply.arguments("{}")
            yield

    checked = []
    parser = ReplyParser(read, ReplyWriter({}, True), lambda call: checked.append(call.name))
    for expected in [], ["first"]:
        parser.feed("x")
        parser.check_calls(is_whole=False)
        assert checked == expected
    parser.check_calls()
    assert checked == ["first", "second"]
