"""What the formats share: calls written as JSON, and calls announced by a marker.

Text that looks like a call and turns out not to be one is given back as content. Once a call's
name and the start of its arguments have been read, it is a call, and the arguments stream.
"""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tokenmill.text.chat.as_text import WriteCalls, write_tagged
from tokenmill.text.chat.messages import Message
from tokenmill.text.reply.parser import ReadAnswer, ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar

NAME = re.compile(r"[\w.-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """How one family of models writes its calls."""

    signs: tuple[str, ...]  # A chat template that contains all of these writes this format.
    # The markers that announce calls, and what reads the calls after each.
    openers: Mapping[str, ReadAnswer] = field(default_factory=dict)
    inner_markers: tuple[str, ...] = ()
    read_reply: ReadAnswer | None = None  # For a format whose calls no marker sets apart.
    grammar: Callable[[CallGrammar], str]  # A reply of calls, in Lark.
    # Calls anywhere in text, if `grammar` with its openers does not give that.
    free_grammar: Callable[[CallGrammar], str] | None = None
    interrupts_thought: tuple[str, ...] = ()  # Starts of calls that models write within a thought.
    answer_prefix: str = ""  # The header of an answer. With one, every reply is parsed.
    reads_hermes: bool = False  # So it also suits a template that shows no tools.
    write: WriteCalls = write_tagged  # For a template that shows no past calls.
    history_id: Callable[[str], str] = str  # A past call's id, in a form the template accepts.
    result_role: str = "tool"
    # A message and a function's definition, in forms that the template accepts.
    fit_history: Callable[[Message], Message] = dict
    fit_function: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that the parser must see, even if it is a special token."""
        return (*self.openers, *self.inner_markers)

    def read(self, reader: Reader, reply: ReplyWriter) -> Reading[None]:
        """Content with calls in it. White space alone around calls is no content."""
        if self.read_reply is not None:
            yield from self.read_reply(reader, reply)
            return
        markers = tuple(self.openers)
        while True:
            space = yield from reader.read_space()
            if reply.num_calls_read and not (yield from reader.peek()):
                return
            if not (marker := (yield from reader.next_of(markers))):
                reply.content(space)
                space = ""
                if not (marker := (yield from reader.copy_up_to(markers, reply.content))):
                    return
            yield from reader.accept(marker)
            num_before = reply.num_calls_read
            reader.record()
            yield from self.openers[marker](reader, reply)
            text = reader.stop_recording()
            if reply.num_calls_read == num_before:
                reply.content(space + marker + text)


def read_json_calls(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    """One call, or an array of them."""
    if not (yield from _accept_after_space(reader, "[")):
        yield from read_json_call(reader, reply)
        return
    while (yield from read_json_call(reader, reply)):
        if not (yield from _accept_after_space(reader, ",")):
            break
    yield from reader.accept("]")


def read_json_call(
    reader: Reader, reply: ReplyWriter, names: Container[str] | None = None
) -> Reading[bool]:
    """An object with a name and arguments, in any order. False if the text is something else."""
    if not (yield from _accept_after_space(reader, "{")):
        return False
    name = None
    arguments = ""  # Held only if they come before the name, or are not an object.
    started = False
    while (key := (yield from _read_key(reader))) is not None:
        is_arguments = key in _ARGUMENT_KEYS and not started
        if is_arguments and name and (yield from reader.peek()) == "{":
            reply.start_call(name)
            started = True
            yield from reader.copy_json(reply.arguments)
        elif is_arguments:
            arguments = yield from _read_json(reader)
        elif key == "name" and not name:
            name = _string((yield from _read_json(reader)))
            if not name or (names is not None and name not in names):
                return False
        else:
            yield from _read_json(reader)
        if not (yield from _accept_after_space(reader, ",")):
            break
    closed = yield from reader.accept("}")
    if closed and name and not started:
        reply.start_call(name)
        reply.arguments(_as_object(arguments))
        return True
    return started


def _read_key(reader: Reader) -> Reading[str | None]:
    yield from reader.read_space()
    if (yield from reader.peek()) != '"':
        return None
    key = _string((yield from _read_json(reader)))
    if not (yield from _accept_after_space(reader, ":")):
        return None
    yield from reader.read_space()
    return key


def _read_json(reader: Reader) -> Reading[str]:
    parts: list[str] = []
    yield from reader.copy_json(parts.append)
    return "".join(parts)


def _accept_after_space(reader: Reader, literal: str) -> Reading[bool]:
    yield from reader.read_space()
    return (yield from reader.accept(literal))


def _string(json_text: str) -> str | None:
    try:
        return msgspec.json.decode(json_text, type=str)  # Unlike json, it refuses lone surrogates.
    except msgspec.DecodeError:
        return None


def _as_object(arguments: str) -> str:
    """Models also leave the arguments out, write null, or quote them as a string."""
    if arguments in ("", "null", '""'):
        return "{}"
    return _string(arguments) or arguments
