"""Writes into the messages whatever a chat template would leave out: tools, calls and results."""

import json
from collections.abc import Callable

from tokenmill.text.chat.messages import Message
from tokenmill.text.chat.traits import TemplateTraits
from tokenmill.text.tools import hermes
from tokenmill.text.tools.offer import Offer

_HOW_TO_CALL = {
    "none": "Do not call any of them now.",
    "auto": (
        "If one would help, call it like this, and wait for its result:\n"
        f'{hermes.START}\n{{"name": <function name>, "arguments": <JSON object>}}\n{hermes.END}\n'
        "Otherwise answer in words."
    ),
    "required": (
        "Answer only with a JSON array of the calls that are needed: "
        '[{"name": <function name>, "arguments": <JSON object>}]'
    ),
    "named": "Answer only with the arguments for this function, as a JSON object.",
}


def fit_to_template(
    messages: list[Message], offer: Offer, traits: TemplateTraits, history_id: Callable[[str], str]
) -> list[Message]:
    """Takes normalised messages, which it may change. Plain chats come back as they are."""
    _rewrite_ids(messages, history_id)
    if not traits.shows_calls:
        messages = [_with_calls_as_text(message) for message in messages]
    elif not traits.shows_parallel_calls:
        messages = [single for message in messages for single in _one_call_each(message)]
    if not traits.shows_results:
        messages = _with_results_as_user_turns(messages)
    if offer.tools and not traits.shows_tools:
        messages = _with_instructions(messages, _describe(offer), traits.shows_system)
    return messages


def _rewrite_ids(messages: list[Message], history_id: Callable[[str], str]) -> None:
    for message in messages:
        if isinstance(message.get("tool_call_id"), str):
            message["tool_call_id"] = history_id(message["tool_call_id"])
        for call in message.get("tool_calls", ()):
            if isinstance(call.get("id"), str):
                call["id"] = history_id(call["id"])


def _with_calls_as_text(message: Message) -> Message:
    calls = [hermes.write_call(call["function"]) for call in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _one_call_each(message: Message) -> list[Message]:
    if "tool_calls" not in message:
        return [message]
    first, *others = message["tool_calls"]
    return [
        message | {"tool_calls": [first]},
        *({"role": message["role"], "content": "", "tool_calls": [call]} for call in others),
    ]


def _with_results_as_user_turns(messages: list[Message]) -> list[Message]:
    """Results and the user's next words share a turn, since many templates demand alternation."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        if follows_result and message["role"] == "user":
            turns[-1]["content"] += "\n" + message["content"]
        else:
            turns.append(message)
        follows_result = is_result
    return turns


def _describe(offer: Offer) -> str:
    listing = (json.dumps(function, ensure_ascii=False) for function in offer.functions.values())
    return "\n".join(["These functions are available:", *listing, "", _HOW_TO_CALL[offer.choice]])


def _with_instructions(messages: list[Message], text: str, as_system: bool) -> list[Message]:
    first, *others = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if as_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *others]
