"""What the tests of the Responses and Messages APIs have the model say, and ask it."""

from typing import Literal
from unittest import mock

import pydantic

from tests.server.replies import hermes

ADD_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
NOW_SCHEMA = {"type": "object", "properties": {}}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "[a-"}}}
THOUGHT = "<think>Hmm, well.</think>"
EVERY_KIND = f"{THOUGHT}Let me see: 🦉.{hermes('now')}\n{hermes('add', a=7)}\nDone."

# One history, in chat's form. The other APIs' forms of it must give the same prompt.
CHAT_TOOLS = [
    {"type": "function", "function": {"name": "now", "parameters": NOW_SCHEMA}},
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds.", "parameters": ADD_SCHEMA},
    },
]
CHAT_HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is\nthe sum?"},
    {
        "role": "assistant",
        "reasoning": "Two calls.",
        "content": "Let me see.",
        "tool_calls": [
            {"id": "c1", "type": "function", "function": {"name": "now", "arguments": "{}"}},
            {"id": "c2", "type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}},
        ],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "noon"},
    {"role": "tool", "tool_call_id": "c2", "content": "19"},
    {"role": "user", "content": "Thanks."},
]
# Shows all that a template is given, so that equal prompts mean equal conversations.
REVEALING_TEMPLATE = (
    "{{ tools | tojson }} {{ enable_thinking }} {{ reasoning_effort }}"
    "{% for m in messages %}\n{{ m.role }} {{ m.tool_call_id }} {{ m.reasoning }} "
    "{{ m.get('tool_calls') | tojson }} {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %} Reply:{% endif %}"
)


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    by_train: bool


def prompt_of(server, send):
    """The text that the engine was given by `send()`, which makes one request."""
    prompts, submit = [], server.llm.submit

    def record(task, submissions, *args, **kwargs):
        prompts.extend(each.prompt for each in submissions)
        return submit(task, submissions, *args, **kwargs)

    with mock.patch.object(server.llm, "submit", record):
        send().json()
    (prompt,) = prompts
    return prompt


def fail_after(server, num_steps, send):
    """Sends a request, and makes the engine die once it has taken that many steps."""
    server.runner.hold()
    call = send()
    if num_steps:
        server.runner.advance(num_steps)
    server.runner.wait_for_step()
    server.runner.failure = RuntimeError("planted")
    server.runner.release()
    return call
