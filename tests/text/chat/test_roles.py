import itertools

import pytest

from tests.text.chat.test_render import render_chat
from tests.text.conversations import TOOLS, assistant, call
from tests.text.vocabularies import SMOLLM3, hub_folder, template
from tokenmill.text.chat.messages import normalize_messages
from tokenmill.text.dialect import Dialect

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
# A letter for each message; "c" is the assistant's call.
ORDERS = ["".join(order) for size in (1, 2) for order in itertools.product("suact", repeat=size)]
ORDERS += [
    "sdu",
    "ssu",
    "uua",
    "usu",
    "aut",
    "ucu",
    "utu",
    "suct",
    "suctu",
    "dduuctt",
    "susctsctau",
    "suaact",
]
TEMPLATES = ["alternating", "last_system", "system_in_last_turn", "smollm3"]


def source_of(name):
    if name == "smollm3":
        return (hub_folder(SMOLLM3) / "chat_template.jinja").read_text()
    return template(name)


def conversation(order):
    return [
        assistant(None, tool_calls=[call("id", "now", "{}")])
        if letter == "c"
        else {"role": ROLES[letter], "content": f"text{index}."}
        for index, letter in enumerate(order)
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_order_of_roles_is_shown_in_full(name, smollm2):
    source = source_of(name)
    for order in ORDERS:
        messages = conversation(order)
        texts = [it["content"] for it in messages if it["role"] != "assistant"]
        served = Dialect(smollm2).prepare(messages, tools=TOOLS, chat_template=source).prompt
        for prompt in (served, render_chat(smollm2, messages, chat_template=source)):
            assert [prompt.count(text) for text in texts] == [1] * len(texts), order
        assert "<add> & é" in served, order


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("alternating", "uau"),
        ("last_system", "usu"),
        ("system_in_last_turn", "suau"),
        ("system_in_last_turn", "uct"),
        ("smollm3", "suu"),
    ],
)
def test_what_a_template_shows_in_full_is_left_as_it_is(name, order, smollm2):
    messages, options = conversation(order), {"chat_template": source_of(name)}
    expected = smollm2.apply_chat_template(
        normalize_messages(messages), tokenize=False, add_generation_prompt=True, **options
    )
    assert render_chat(smollm2, messages, **options) == expected


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        ("system_in_last_turn", ("su", "ct", "ct")),  # At a new user turn, it moves the system's.
        *itertools.product(
            ["alternating", "last_system", "smollm3"],
            [("su", "ct", "ct"), ("dduu", "ct", "au"), ("sus", "ct", "cts")],
        ),
    ],
)
def test_an_agents_next_prompt_begins_with_its_last(name, turns, smollm2):
    prepare, source = Dialect(smollm2).prepare, source_of(name)
    prompts = [
        prepare(conversation(order), tools=TOOLS, chat_template=source).prompt
        for order in itertools.accumulate(turns)
    ]
    for before, after in itertools.pairwise(prompts):
        assert after.startswith(before)
