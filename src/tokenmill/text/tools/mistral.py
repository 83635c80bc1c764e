"""Mistral: [TOOL_CALLS][{"name": ..., "arguments": {...}}] or [TOOL_CALLS]name[ARGS]{...}"""

import hashlib
import json

from tokenmill.text.grammar.schema.shapes import Document
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import GAP, CallGrammar, Inexpressible
from tokenmill.text.tools.calls import (
    NAME,
    ToolFormat,
    read_json_calls,
)

_CALLS = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"
_ID_LENGTH = 9


def _read_calls(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    yield from reader.read_space()
    name = yield from reader.read_run(NAME)
    if not name:
        yield from read_json_calls(reader, reply)
        return
    if (yield from reader.accept(_CALL_ID)):
        yield from reader.read_run(NAME)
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


def _grammar(grammar: CallGrammar) -> str:
    start = grammar.opener(_CALLS)
    call_id = f"{grammar.marker(_CALL_ID)} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/"

    def write(name: str, arguments: Document | None) -> str:
        if not NAME.fullmatch(name):
            raise Inexpressible
        marked = f"{json.dumps(name)} ({call_id})? {grammar.marker(_ARGUMENTS)}"
        heads = {json.dumps(name): name, marked: grammar.head_of(_ARGUMENTS)}
        return grammar.json_after(heads, arguments)

    named = grammar.any_function(write)
    return grammar.one_or_more(f"{start} {GAP} ({grammar.json_calls()} | {named})")


MISTRAL = ToolFormat(
    signs=(_CALLS,),
    openers={_CALLS: _read_calls},
    inner_markers=(_CALL_ID, _ARGUMENTS),
    grammar=_grammar,
    history_id=_history_id,
)
