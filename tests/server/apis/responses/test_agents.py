"""Requests in the shapes that Codex sends: namespaces, custom tools and tools found by a search."""

import pytest

from tests.server.apis.responses.test_responses import TOOLS, either_way, post, respond
from tests.server.replies import hermes
from tests.server.scripts import THOUGHT, prompt_of

HI = {"role": "user", "content": "Hi"}
MATHS = {"type": "namespace", "name": "maths", "description": "About numbers.", "tools": TOOLS}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
WEB = {"type": "web_search", "external_web_access": False}


def custom(syntax="lark", definition='start: "sow " ("oats" | "rye")'):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "plan", "format": grammar}


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": parts}


def prompt(server, **fields):
    return prompt_of(server, lambda: post(server, max_output_tokens=1, store=False, **fields))


def replayed(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def test_each_turn_of_codex_reads_only_what_is_new(server, caplog):
    settings = {
        "tools": [*TOOLS, MATHS, custom(), WEB],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a session",
        "client_metadata": {"turn_id": "1"},
    }
    history = [
        message("developer", "Write code."),
        message("developer", "No skills.", "Only read files."),
        message("user", "The folder is /work."),
        message("user", "Add one."),
    ]
    server.script(hermes("maths__add", a=1))
    first = respond(server, True, input=history, **settings)
    assert "does not run: web_search" in caplog.text
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": [image]}
    history += [*replayed(first), result]
    server.script("Done.")
    second = respond(server, True, input=history, **settings)
    history += [*replayed(second), message("developer", "Now write too."), message("user", "More.")]
    third = respond(server, True, input=history, **settings)
    for earlier, later in ((first, second), (second, third)):
        assert later.usage.input_tokens_details.cached_tokens > earlier.usage.total_tokens - 18


@either_way
@pytest.mark.parametrize("written", ["maths__add", "add"])
def test_a_namespace_works_both_ways(thinker, stream, written):
    thinker.script(hermes(written, a=7))
    response = respond(thinker, stream, tools=[MATHS])
    (call,) = response.output
    assert (call.namespace, call.name, call.arguments) == ("maths", "add", '{"a": 7}')
    text = prompt(thinker, tools=[MATHS], input=[HI, *replayed(response)])
    assert text.count('"maths__add"') == 2 and text.count("About numbers.") == 1


def test_namespaces_may_share_a_name(thinker):
    tools = [MATHS, MATHS | {"name": "sets"}]
    thinker.script(hermes("sets__add", a=7))
    assert respond(thinker, False, tools=tools).output[0].namespace == "sets"
    choice = {"type": "function", "name": "add"}
    assert "several namespaces" in post(thinker, tools=tools, tool_choice=choice).error()["message"]
    assert post(thinker, tools=[MATHS, MATHS]).error()["param"] == "tools[1].tools[0]"


@either_way
def test_a_custom_tool_works_both_ways(thinker, stream):
    thinker.script(hermes("plan", input='sow "oats"\n'))
    response = respond(thinker, stream, tools=[custom()])
    (call,) = response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "plan", 'sow "oats"\n')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Sown."}
    text = prompt(thinker, tools=[custom()], input=[HI, *replayed(response), result])
    assert all(words in text for words in ("lark grammar", r'{"input": "sow \"oats\"\n"}', "Sown."))


@either_way
@pytest.mark.parametrize("choice", ["required", {"type": "custom", "name": "plan"}], ids=str)
@pytest.mark.parametrize("tool", [custom(), custom("regex", "sow (oats|rye)")], ids=["lark", "re"])
def test_a_forced_custom_tool_obeys_its_grammar(server, stream, choice, tool):
    (call,) = respond(server, stream, tools=[tool], tool_choice=choice).output
    assert call.type == "custom_tool_call" and call.input in ("sow oats", "sow rye")


@either_way
def test_a_tool_that_a_search_loads_leaves_the_prompts_start_alone(thinker, stream):
    deferred = MATHS | {"tools": [tool | {"defer_loading": True} for tool in TOOLS]}
    tools = [SEARCH, deferred]
    before = prompt(thinker, tools=tools)
    assert "maths__add" not in before and "maths__add" in prompt(thinker, tools=[deferred])

    thinker.script(hermes("tool_search", query="sums"))
    response = respond(thinker, stream, tools=tools)
    (search,) = response.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "sums"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [deferred]}
    history = [HI, *replayed(response), found, found]
    after = prompt(thinker, tools=tools, input=history)
    assert after.startswith(before.removesuffix(" Reply:")) and after.count("Adds.") == 1
    thinker.script(hermes("maths__add", a=7))
    assert respond(thinker, stream, tools=tools, input=history).output[0].namespace == "maths"


def test_additional_tools_are_listed_at_first_and_described_in_place_later(thinker):
    more = {"type": "additional_tools", "role": "developer", "tools": [MATHS]}
    assert prompt(thinker, input=[more, HI]) == prompt(thinker, tools=[MATHS])
    later = prompt(thinker, input=[HI, more])
    assert later.index("Hi") < later.index("maths__add")


def test_allowed_tools_are_the_only_ones_offered(thinker):
    allowed = [{"type": "function", "name": "add"}, WEB]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    assert prompt(thinker, tools=TOOLS, tool_choice=choice) == prompt(thinker, tools=TOOLS[1:])


@either_way
def test_a_thought_comes_back_from_its_encrypted_content(thinker, stream):
    thinker.script(f"{THOUGHT}Yes.")
    thought = respond(thinker, stream, include=["reasoning.encrypted_content"]).output[0]
    carried = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    assert "Hmm, well." in prompt(thinker, input=[HI, carried, HI])
    recent = {"context": "current_turn"}
    assert "Hmm" not in prompt(thinker, input=[HI, carried, HI], reasoning=recent)
    assert "Hmm" in prompt(thinker, input=[HI, carried], reasoning=recent)


def test_an_item_can_change_the_effort(thinker):
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    updated = prompt(thinker, input=[HI, update], reasoning={"effort": "high"})
    assert updated == prompt(thinker, reasoning={"effort": "low"})


def test_a_refusal_and_another_servers_items_do_not_end_a_conversation(thinker):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]}
    text = prompt(thinker, input=[HI, {"type": "web_search_call", "id": "ws_1"}, refusal, HI])
    assert "[web_search_call left out" in text and "I will not." in text


def test_options_for_a_full_context_are_taken_until_it_is_full(server):
    server.script("Yes.")
    rare = {"truncation": "auto", "context_management": [{"type": "compaction"}]}
    assert respond(server, False, max_output_tokens=10**6, **rare).output_text == "Yes."
    assert b"context_length_exceeded" in post(server, input="word " * 3000, **rare).body


@either_way
def test_prewarming_fills_the_cache_and_writes_nothing(server, stream):
    salt = {"cache_salt": f"prewarm {stream}"}
    warm = respond(server, stream, prompt_cache_options={"prewarm": True}, **salt)
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    later = respond(server, stream, max_output_tokens=1, **salt)
    assert later.usage.input_tokens_details.cached_tokens
