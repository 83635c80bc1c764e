"""gpt-oss, whose whole reply is a series of messages, each with a header that says what it is:

<|channel|>final<|message|>text
<|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}
"""

import json
import re
from typing import Any

from tokenmill.text.chat.messages import Message
from tokenmill.text.grammar.schema.shapes import Document
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible
from tokenmill.text.tools.calls import ToolFormat

_CHANNEL, _MESSAGE, _START, _CONSTRAIN = "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_TO = "to=functions."
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def _read(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    while (yield from reader.peek()):
        header: list[str] = []
        # A continued message has no header.
        if (yield from reader.next_of((_START, _CHANNEL, " to=", _TO))):
            yield from reader.copy_up_to((_MESSAGE,), header.append)
            if not (yield from reader.accept(_MESSAGE)):
                return
        emit, text = reply.content, "".join(header)
        if reply.functions and (recipient := _RECIPIENT.search(text)):
            reply.start_call(recipient[1])
            emit = reply.arguments
        elif f"{_CHANNEL}analysis" in text:
            emit = reply.reasoning
        yield from reader.accept((yield from reader.copy_up_to(_ENDS, emit)))


def _grammar(grammar: CallGrammar) -> str:
    """A call ends the turn, so there is only one."""
    kind = grammar.marker(f" {_CONSTRAIN}json{_MESSAGE}")
    start = grammar.marker(f"{_CHANNEL}commentary {_TO}")
    return f"{start} {_any_call(grammar, kind)}"


def _free_grammar(grammar: CallGrammar) -> str:
    """The recipient may come before the channel or after it."""
    signs = " | ".join(['" "', *map(grammar.marker, (_CHANNEL, _CONSTRAIN))])
    header = grammar.rule(f"(({signs}) /[a-z]{{1,10}}/?){{0,5}} {grammar.marker(_MESSAGE)}")
    return grammar.among_text(last_call=f"{grammar.text_up_to(_TO)} {_any_call(grammar, header)}")


def _any_call(grammar: CallGrammar, header: str) -> str:
    """A name, the rest of the header, and the arguments."""

    def write(name: str, arguments: Document | None) -> str:
        if not _RECIPIENT.fullmatch(_TO + name):
            raise Inexpressible
        head = {f"{json.dumps(name)} {header}": grammar.head_of(_MESSAGE)}
        return grammar.json_after(head, arguments)

    return grammar.any_function(write)


def _fit_history(message: Message) -> Message:
    """Beside calls, the template refuses to show both a thought and content."""
    if not (message.get("tool_calls") and message.get("thinking") and message["content"]):
        return message
    return message | {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}


def _fit_function(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"description": function.get("description") or ""}


HARMONY = ToolFormat(
    signs=(_CHANNEL, _MESSAGE),
    inner_markers=(_CHANNEL, _MESSAGE, _START, *_ENDS),
    read_reply=_read,
    grammar=_grammar,
    free_grammar=_free_grammar,
    answer_prefix=f"{_CHANNEL}final{_MESSAGE}",
    fit_history=_fit_history,
    fit_function=_fit_function,
)
