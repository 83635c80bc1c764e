"""Past tool calls and their results as plain text, for a template that cannot show them."""

import json
from collections.abc import Callable
from typing import Any

from tokenmill.text.chat.messages import Message

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"

WriteCalls = Callable[[list[dict[str, Any]]], str]  # Gets each call's name and arguments.


def write_tagged(calls: list[dict[str, Any]]) -> str:
    """The Hermes format, which more models know than any other."""
    texts = (json.dumps(call, ensure_ascii=False) for call in calls)
    return "\n".join(f"{CALL_START}\n{text}\n{CALL_END}" for text in texts)


def with_calls_as_text(messages: list[Message], write_calls: WriteCalls) -> list[Message]:
    return [
        _with_text(message, write_calls) if "tool_calls" in message else message
        for message in messages
    ]


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """Results and the user's next words share a turn, since many templates demand alternation."""
    turns: list[tuple[Message, list[str]]] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        if not (follows_result and message["role"] == "user"):
            turns.append((message, []))
        turns[-1][1].append(message["content"])
        follows_result = is_result
    return [message | {"content": "\n".join(texts)} for message, texts in turns]


def _with_text(message: Message, write_calls: WriteCalls) -> Message:
    plain = dict(message)
    functions = [call["function"] for call in plain.pop("tool_calls")]
    calls = write_calls([{"name": it["name"], "arguments": it["arguments"]} for it in functions])
    return plain | {"content": "\n".join(filter(None, [message["content"], calls]))}
