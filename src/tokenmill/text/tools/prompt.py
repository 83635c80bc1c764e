"""Writes into the messages what a chat template would leave out: tools, calls, results, names."""

import json
from typing import Any

from tokenmill.text.chat.as_text import (
    CALL_END,
    CALL_START,
    with_calls_as_text,
    with_results_as_text,
)
from tokenmill.text.chat.messages import INSTRUCTION_ROLES, Message
from tokenmill.text.chat.traits import TemplateTraits
from tokenmill.text.tokenizer.quoting import Quoting
from tokenmill.text.tools.calls import ToolFormat
from tokenmill.text.tools.offer import Offer

_HOW_TO_CALL = (
    "If one would help, call it like this, and wait for its result:\n"
    f'{CALL_START}\n{{"name": <function name>, "arguments": <JSON object>}}\n{CALL_END}\n'
    "Otherwise answer in words."
)


def fit_to_template(
    messages: list[Message],
    offer: Offer,
    traits: TemplateTraits,
    tool_format: ToolFormat,
    quoting: Quoting,
) -> list[Message]:
    """Takes normalised messages, which it may change. The result is quoted."""
    _rewrite_ids(messages, tool_format)
    if not traits.shows_name:
        messages = list(map(_with_name_in_text, messages))
    # From here on, the tags that are written into the messages are control tokens.
    messages = quoting.quote_messages(messages)
    messages = list(map(tool_format.fit_history, messages))
    if not traits.shows_calls:
        messages = with_calls_as_text(messages, tool_format.write)
    elif not traits.shows_parallel_calls:
        messages = [single for message in messages for single in _one_call_each(message)]
    if not traits.shows_results:
        messages = with_results_as_text(messages)
    for message in messages:
        if message["role"] == "tool":
            message["role"] = tool_format.result_role
    if offer.functions and not traits.shows_tools:
        messages = _with_listing(messages, quoting.quote(offer.shown_tools), traits.shows_system)
        if offer.choice != "auto":
            messages = _with_demand(messages, offer, quoting)
    return messages


def _with_name_in_text(message: Message) -> Message:
    """Lets the model tell speakers apart. Its own turns get no name, which it would imitate."""
    if message.get("name") and message["role"] in ("user", *INSTRUCTION_ROLES):
        return message | {"content": f"{message['name']}: {message['content']}"}
    return message


def _rewrite_ids(messages: list[Message], tool_format: ToolFormat) -> None:
    for message in messages:
        if isinstance(message.get("tool_call_id"), str):
            message["tool_call_id"] = tool_format.history_id(message["tool_call_id"])
        for call in message.get("tool_calls", ()):
            if isinstance(call.get("id"), str):
                call["id"] = tool_format.history_id(call["id"])


def _one_call_each(message: Message) -> list[Message]:
    if "tool_calls" not in message:
        return [message]
    first, *others = message["tool_calls"]
    return [
        message | {"tool_calls": [first]},
        *({"role": message["role"], "content": "", "tool_calls": [call]} for call in others),
    ]


def _with_listing(
    messages: list[Message], tools: list[dict[str, Any]], as_system: bool
) -> list[Message]:
    listing = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = "\n".join(["These functions are available:", *listing, "", _HOW_TO_CALL])
    first, *others = messages
    if first["role"] in INSTRUCTION_ROLES:
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if as_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *others]


def _with_demand(messages: list[Message], offer: Offer, quoting: Quoting) -> list[Message]:
    """Says what `tool_choice` demands, at the end, so that a change keeps the cached prompt."""
    match offer.choice:
        case "none":
            text = "Do not call any function now."
        case "required":
            text = (
                "Answer only with a JSON array of the calls that are needed: "
                '[{"name": <function name>, "arguments": <JSON object>}]'
            )
        case _:
            (name,) = map(quoting.quote, offer.functions)
            text = f"Answer only with the arguments for the function {name}, as a JSON object."
    end = len(messages) - (messages[-1]["role"] == "assistant")  # That one may be continued.
    if end and messages[end - 1]["role"] == "user":
        messages[end - 1]["content"] += f"\n\n{text}"
    else:
        messages.insert(end, {"role": "user", "content": text})
    return messages
