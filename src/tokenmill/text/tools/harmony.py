"""gpt-oss, whose whole reply is a series of messages, each with a header that says what it is:

<|channel|>final<|message|>text
<|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}
"""

import json
import re
from typing import Any

from tokenmill.text.chat.messages import Message
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible, Schema
from tokenmill.text.tools.calls import Functions, ToolFormat

_CHANNEL, _MESSAGE, _START, _CONSTRAIN = "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def _read(reader: Reader, reply: ReplyWriter, functions: Functions) -> Reading[None]:
    while (yield from reader.peek()):
        header: list[str] = []
        # A continued message has no header.
        if (yield from reader.next_of((_START, _CHANNEL, " to=", "to=functions."))):
            yield from reader.copy_up_to((_MESSAGE,), header.append)
            if not (yield from reader.accept(_MESSAGE)):
                return
        emit, text = reply.content, "".join(header)
        if functions and (recipient := _RECIPIENT.search(text)):
            reply.start_call(recipient[1])
            emit = reply.arguments
        elif f"{_CHANNEL}analysis" in text:
            emit = reply.reasoning
        yield from reader.accept((yield from reader.copy_up_to(_ENDS, emit)))


def _grammar(grammar: CallGrammar) -> str:
    """A call ends the turn, so there is only one."""

    def write(name: str, schema: Schema | None) -> str:
        if not _RECIPIENT.fullmatch(recipient := f"to=functions.{name}"):
            raise Inexpressible
        kind = grammar.marker(f"{_CONSTRAIN}json{_MESSAGE}")
        return f"{json.dumps(f'commentary {recipient} ')} {kind} {grammar.json(schema)}"

    return f"{grammar.marker(_CHANNEL)} {grammar.any_function(write)}"


def _fit_history(message: Message) -> Message:
    """Beside calls, the template refuses to show both a thought and content."""
    if not (message.get("tool_calls") and message.get("thinking") and message["content"]):
        return message
    return message | {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}


def _fit_function(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"description": function.get("description") or ""}


HARMONY = ToolFormat(
    signs=(_CHANNEL, _MESSAGE),
    openers=(f"{_CHANNEL}commentary",),
    inner_markers=(_MESSAGE, _START, *_ENDS),
    read=_read,
    grammar=_grammar,
    answer_prefix=f"{_CHANNEL}final{_MESSAGE}",
    fit_history=_fit_history,
    fit_function=_fit_function,
)
