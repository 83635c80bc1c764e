"""Gemma 4: <|tool_call>call:name{key:<|"|>text<|"|>,n:1}<tool_call|>"""

import json
import re

from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import (
    CallGrammar,
    Inexpressible,
    Schema,
    listed,
    require_only,
)
from tokenmill.text.tools.calls import NAME, Functions, ToolFormat, read_marked_calls
from tokenmill.text.tools.literals import copy_members

_START, _END, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_ANY_NAME = re.compile(r"[^\s{<]*")
_MAX_DEPTH = 12  # A schema that refers to itself has no end.


def _read(reader: Reader, reply: ReplyWriter, functions: Functions) -> Reading[None]:
    return read_marked_calls(reader, reply, {_START: _read_call})


def _read_call(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    yield from reader.read_space()
    if not (yield from reader.accept("call:")):
        return
    name = yield from reader.read_run(_ANY_NAME)
    if name and (yield from reader.accept("{")):
        reply.start_call(name)
        yield from copy_members(reader, reply.arguments, (_QUOTE,), has_escapes=False)
        yield from reader.read_space()
        yield from reader.accept(_END, even_if_cut=True)


def _grammar(grammar: CallGrammar) -> str:
    def write(name: str, schema: Schema | None) -> str:
        if schema is None:
            text = f"{grammar.marker(_QUOTE)} {grammar.text_up_to(_QUOTE)}"
            arguments = f'"{{" (/[^<]/ | {text})* "}}"'
        elif _ANY_NAME.fullmatch(name):
            arguments = _value(grammar, schema, _MAX_DEPTH)
        else:
            raise Inexpressible
        return f"{json.dumps(f'call:{name}')} {arguments}"

    call = grammar.any_function(write)
    return grammar.one_or_more(f"{grammar.marker(_START)} {call} {grammar.marker(_END)}")


def _value(grammar: CallGrammar, schema: Schema, depth_left: int) -> str:
    if not depth_left:
        raise Inexpressible
    quote = grammar.marker(_QUOTE)

    def member(key: str, value: Schema) -> str:
        if not NAME.fullmatch(key) or not key:
            raise Inexpressible
        return f"{json.dumps(f'{key}:')} {_value(grammar, value, depth_left - 1)}"

    def literal(value: object) -> str:
        if isinstance(value, dict | list) or _QUOTE in str(value):
            raise Inexpressible
        text = json.dumps(value if isinstance(value, str) else json.dumps(value))
        return f"{quote} {text} {quote}" if isinstance(value, str) else text

    options: list[str] = []
    for each in grammar.alternatives(schema):
        if values := listed(each):
            options += map(literal, values)
        elif each["type"] == "string":
            require_only(each, "type")
            options.append(f"{quote} {grammar.text_up_to(_QUOTE)}")
        elif each["type"] == "array":
            require_only(each, "type", "items")
            item = _value(grammar, grammar.resolved(each.get("items")), depth_left - 1)
            options.append(f'"[" ({item} ("," {item})*)? "]"')
        elif each["type"] == "object":
            members = grammar.members(each, member, '","')
            options.append(f'"{{" {members} "}}"')
        else:
            options.append(grammar.json(each))
    return grammar.rule(" | ".join(options))


GEMMA4 = ToolFormat(
    signs=(_START, _QUOTE),
    openers=(_START,),
    inner_markers=(_END, _QUOTE),
    read=_read,
    grammar=_grammar,
    interrupts_thought=(_START,),
)
