"""Mistral: [TOOL_CALLS][{"name": ..., "arguments": {...}}] or [TOOL_CALLS]name[ARGS]{...}"""

import hashlib
import re
from collections.abc import Container

from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.calls import ToolFormat, read_json_calls, read_marked_calls

_CALLS = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"
_WORD = re.compile(r"[\w.-]*")
_ID_LENGTH = 9


def _read(reader: Reader, reply: ReplyWriter, names: Container[str]) -> Reading[None]:
    return read_marked_calls(reader, reply, {_CALLS: _read_calls})


def _read_calls(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    yield from reader.read_space()
    name = yield from reader.read_run(_WORD)
    if not name:
        yield from read_json_calls(reader, reply)
        return
    if (yield from reader.accept(_CALL_ID)):
        yield from reader.read_run(_WORD)
    yield from reader.accept(_ARGUMENTS)
    yield from reader.read_space()
    if (yield from reader.peek()) == "{":
        reply.start_call(name)
        yield from reader.copy_json(reply.arguments)


def _history_id(call_id: str) -> str:
    """The templates refuse any id but nine letters and digits."""
    if len(call_id) == _ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


MISTRAL = ToolFormat(
    signs=(_CALLS,),
    openers=(_CALLS,),
    inner_markers=(_CALL_ID, _ARGUMENTS),
    read=_read,
    grammar="({0} GAP? (calls | name ({1} /[a-zA-Z0-9]{{9}}/)? {2}? arguments))+",
    history_id=_history_id,
)
