"""Requests in the shapes that Claude Code sends."""

import pytest

from tests.server.apis.anthropic.test_messages import (
    HI,
    IMAGE,
    TOOLS,
    create,
    either_way,
    outline,
    post,
    refusal,
)
from tests.server.replies import hermes
from tests.server.scripts import THOUGHT, prompt_of

(HELLO,) = HI["messages"]
NOW, ADD = TOOLS
DEFERRED = [NOW, ADD | {"defer_loading": True}]
WEB = {"type": "web_search_20250305", "name": "web_search"}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def result(*blocks, call_id="c1", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": list(blocks), **fields}


def prompt(server, *more, **fields):
    return prompt_of(server, lambda: post(server, messages=[HELLO, *more], max_tokens=1, **fields))


def prompt_size(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_each_turn_of_claude_code_reads_only_what_is_new(server):
    def ask(suffix):
        billing = f"x-anthropic-billing-header: cc_version=9.9.9; cch={suffix};"
        return create(
            server,
            True,
            system=[text(billing), text("You are an agent."), text("Write code.")],
            messages=history,
            tools=DEFERRED,
            max_tokens=32_000,
            metadata={"user_id": "{}"},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        )

    history = [
        turn("user", text("A reminder."), text("What time is it?")),
        turn("system", text("The folder is /work.")),
    ]
    server.script(hermes("now"))
    first = ask("1a2b3")
    history += [first.to_param(), turn("user", result(IMAGE, call_id=first.content[0].id))]
    server.script("Noon.")
    second = ask("4c5d6")
    history += [second.to_param(), turn("user", text("Thanks.")), turn("system", text("Be brief."))]
    third = ask("7e8f9")
    for earlier, later in ((first, second), (second, third)):
        known = prompt_size(earlier) + earlier.usage.output_tokens
        assert later.usage.cache_read_input_tokens > known - 18


def test_the_billing_line_is_dropped_and_nothing_else(thinker):
    line = "x-anthropic-billing-header: cch=1;"
    assert prompt(thinker, system=[text(line)]) == prompt(thinker)
    assert prompt(thinker, system=f"{line}\nBe brief.") == prompt(thinker, system="Be brief.")
    assert line in prompt(thinker, turn("user", text(line)))


def test_a_long_prompt_is_refused_in_the_words_that_clients_match(server):
    messages = [turn("user", text("word " * 3000))]
    count = server.post("/v1/messages/count_tokens", HI | {"messages": messages}).json()
    words = f"prompt is too long: {count['input_tokens']} tokens > 2047 maximum"
    assert refusal(post(server, messages=messages)).message.startswith(words)


def test_a_result_becomes_text_or_a_note(thinker):
    plain = {"type": "document", "title": "Owls", "source": {"type": "text", "data": "Grey."}}
    nested = {"type": "document", "source": {"type": "content", "content": [text("Wet."), IMAGE]}}
    found = {"type": "search_result", "title": "Rye", "source": "a.txt", "content": [text("Tall.")]}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    shown = prompt(thinker, turn("user", result(plain, nested, found, status="failed"), pdf))
    assert "Error:\nOwls\nGrey.\nWet.\n[image left out" in shown and "Rye\na.txt\nTall." in shown
    assert "[document left out" in shown and "AAAA" not in shown
    assert "Owls\nGrey." in prompt(thinker, turn("user", plain))


@pytest.mark.parametrize(
    "loading",
    [
        turn("user", result({"type": "tool_reference", "tool_name": "add"})),
        turn(
            "system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "add"}}
        ),
    ],
    ids=["search", "addition"],
)
def test_a_loaded_tool_leaves_the_prompts_start_alone(thinker, loading):
    before = prompt(thinker, tools=[NOW])
    assert prompt(thinker, tools=DEFERRED) == before
    after = prompt(thinker, loading, loading, tools=DEFERRED)
    assert after.startswith(before.removesuffix(" Reply:")) and after.count("Adds.") == 1
    thinker.script(hermes("add", a=7))
    message = create(thinker, False, messages=[HELLO, loading], tools=DEFERRED)
    assert outline(message) == [("add", {"a": 7})]


def test_a_deferred_tool_is_listed_if_nothing_could_load_it(thinker):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert prompt(thinker, tools=[*DEFERRED, search]) == prompt(thinker, tools=TOOLS)
    assert "Adds." in prompt(thinker, tools=DEFERRED, tool_choice={"type": "tool", "name": "add"})


def test_a_system_message_can_change_tools_and_effort_and_can_lapse(thinker):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ADD}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "add"}}
    assert "Adds." in prompt(thinker, turn("system", added))
    assert "Adds." not in prompt(thinker, turn("system", removed), tools=TOOLS)
    low = {"output_config": {"effort": "low"}}
    assert prompt(thinker, {"role": "system", **low}) == prompt(thinker, **low)
    passing = turn("system", text("Just now."), clear_at="next_user_message")
    assert "Just now." in prompt(thinker, passing)
    assert "Just now." not in prompt(thinker, passing, HELLO)


def test_a_hosted_tool_is_skipped_unless_it_is_forced(thinker, caplog):
    assert "not available here: web_search." in prompt(thinker, tools=[NOW, WEB])
    assert "does not run: web_search" in caplog.text
    for choice in ({"type": "any"}, {"type": "tool", "name": "web_search"}):
        assert (
            "forces 'web_search'" in refusal(post(thinker, tools=[WEB], tool_choice=choice)).message
        )


@either_way
def test_an_omitted_thought_comes_back_from_its_signature(thinker, stream):
    thinker.script(f"{THOUGHT}Yes.")
    message = create(thinker, stream, thinking={"type": "adaptive", "display": "omitted"})
    assert outline(message)[0] == ("thinking", "")
    assert "Hmm, well." in prompt(
        thinker, turn("assistant", message.content[0].model_dump()), HELLO
    )
