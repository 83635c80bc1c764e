"""OpenAI's chat messages, checked and put into the one shape that templates expect."""

import json
from typing import Any

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.text.chat.template import plain_data
from tokenmill.utils.unicode import excerpt

Message = dict[str, Any]

# The type of each content part that holds text, and the key that holds it.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_MEDIA_WORDS = ("image", "audio", "video", "file")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # Templates read any of these.


def normalize_messages(messages: object) -> list[Message]:
    """Copies in which `content` is a string, arguments are objects and no value is null.

    Normalising the result again changes nothing.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise _invalid("messages", "must be a list of at least one message")
    return [
        _normalize(message, f"messages[{index}]")
        for index, message in enumerate(plain_data(messages, "messages"))
    ]


def _normalize(given: object, where: str) -> Message:
    if not isinstance(given, dict):
        raise _invalid(where, "must be an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise _invalid(f"{where}.role", "must be a string such as 'user'")
    if "audio" in message:
        raise _unsupported(f"{where}.audio", "audio")
    message["content"] = _text(message.get("content", ""), f"{where}.content")

    if key := next((key for key in _REASONING_KEYS if key in message), None):
        message |= dict.fromkeys(_REASONING_KEYS, _text(message[key], f"{where}.{key}"))

    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # Some templates only ask whether the key is there.
    elif isinstance(message["tool_calls"], list | tuple):
        message["tool_calls"] = [
            _call(call, f"{where}.tool_calls[{index}]")
            for index, call in enumerate(message["tool_calls"])
        ]
    else:
        raise _invalid(f"{where}.tool_calls", "must be a list")
    return message


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _invalid(where, "must be a string, null or a list of text parts")
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise _invalid(where, "must be an object with a type")
    kind = str(part.get("type") or next(iter(part), ""))  # vLLM lets the only key name the type.
    if any(word in kind for word in _MEDIA_WORDS):
        raise _unsupported(where, kind)
    if kind not in _TEXT_KEYS:
        raise _invalid(where, f"has the unknown type {excerpt(kind, 40)!r}")
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise _invalid(f"{where}.{_TEXT_KEYS[kind]}", "must be a string")
    return text


def _call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function} if isinstance(call, dict):
            arguments = _arguments(function.get("arguments"))
            return {**call, "function": {**function, "arguments": arguments}}
    raise _invalid(where, "must have a function with a name")


def _arguments(arguments: object) -> dict[str, Any]:
    """A model's own broken call comes back in the history, and must not end the conversation."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return {}
    return arguments if isinstance(arguments, dict) else {}


def _invalid(where: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{where} {problem}.", parameter=where)


def _unsupported(where: str, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where}: {excerpt(kind, 40)} input is not supported; tokenmill reads text only.",
        parameter=where,
    )
