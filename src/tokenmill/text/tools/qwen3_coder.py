"""Qwen3-Coder and Qwen3.5, with each tag on a line of its own:

<tool_call> <function=name> <parameter=key> value </parameter> </function> </tool_call>

A value is bare, so only the tool's schema tells the text 12 from the number.
"""

import functools
import json
import re

import msgspec

from tokenmill.text.chat.as_text import CALL_END, CALL_START
from tokenmill.text.grammar.lark import literal
from tokenmill.text.grammar.schema.parts import type_of
from tokenmill.text.grammar.schema.rules import Brackets
from tokenmill.text.grammar.schema.shapes import Document, Shape
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Emit, Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible, Schema
from tokenmill.text.tools.calls import ToolFormat
from tokenmill.text.tools.hermes import read_block
from tokenmill.text.tools.literals import bare_value, escaping

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END)
_AFTER_VALUE = (_PARAMETER, _FUNCTION_END, CALL_END)
_NEWLINE = json.dumps("\n")
# In a grammar, the end tag counts only at the end of a line. Once the value has had an opening tag
# of its own, it must have the line to itself. The call's next tag never follows on the same line.
_TEXT_VALUE = (
    r"((/(?s:.*\n)/ | /(?s:.*)/ & ~/(?s:.*<parameter.*)/)"
    r' & ~/(?s:.*<\/parameter><(?:parameter=|\/function).*)/) "</parameter>\n"'
)
_LABEL = re.compile(r"[^<>\n]*")
_MAX_SCHEMAS = 64  # That are read for one parameter's types. References can form a loop.


def _read_call(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    if not (name := (yield from _read_label(reader, _FUNCTION))):
        yield from read_block(reader, reply)  # The models sometimes fall back to JSON.
        return
    reply.start_call(name)
    reply.arguments("{")
    schema, separator = reply.functions.get(name, {}).get("parameters") or {}, ""
    while key := (yield from _read_label(reader, _PARAMETER)):
        reply.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        separator = ", "
        if not (yield from _read_value(reader, reply, _types_of(schema, key))):
            return
    if (yield from reader.next_of((_FUNCTION_END, CALL_END))):
        reply.arguments("}")
    yield from reader.accept(_FUNCTION_END, even_if_cut=True)
    yield from reader.read_space()
    yield from reader.accept(CALL_END, even_if_cut=True)


def _read_label(reader: Reader, tag: str) -> Reading[str]:
    yield from reader.read_space()
    if not (yield from reader.accept(tag)):
        return ""
    label = yield from reader.read_run(_LABEL)
    return label if (yield from reader.accept(">")) else ""


def _read_value(reader: Reader, reply: ReplyWriter, types: set[str]) -> Reading[bool]:
    """Text streams. Any other value is held until it is whole. False if it was cut off."""
    if not (yield from reader.next_of(_VALUE_ENDS)):
        yield from reader.accept("\n")
    if types == {"string"}:
        reply.arguments('"')
        is_whole = yield from _copy_value(reader, escaping(reply.arguments))
        reply.arguments('"' if is_whole else "")
    else:
        parts: list[str] = []
        is_whole = yield from _copy_value(reader, parts.append)
        reply.arguments(_as_json("".join(parts), types))
    return is_whole


def _copy_value(reader: Reader, emit: Emit) -> Reading[bool]:
    """A value may have its own end tag in it, so that counts only before the call's next tag."""
    while end := (yield from reader.copy_up_to(_VALUE_ENDS, emit)):
        yield from reader.accept(end)
        space = yield from reader.read_space()
        if (yield from reader.next_of(_AFTER_VALUE)) or not (yield from reader.peek()):
            return True
        emit(end + space)
    return False


def _as_json(text: str, types: set[str]) -> str:
    written = bare_value(text.strip()) or text.strip()
    try:
        kind = type_of(msgspec.json.decode(written)).replace("integer", "number")
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    is_text = kind == "string" or ("string" in types and kind not in types)
    return json.dumps(text, ensure_ascii=False) if is_text else written


def _types_of(root: Schema, key: str) -> set[str]:
    """What the parameter may be. Empty if the schema does not say."""
    properties = root.get("properties")
    pending, types = [properties.get(key) if isinstance(properties, dict) else None], set()
    for _ in range(_MAX_SCHEMAS):
        match pending.pop() if pending else None:
            case {"type": str(kind)}:
                types.add(kind)
            case {"type": list(kinds)}:
                types.update(map(str, kinds))
            case {"enum": list(values)}:
                types.update(map(type_of, values))
            case {"const": value}:
                types.add(type_of(value))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
                pending += parts
            case {"$ref": str(path)}:
                target: object = root
                for step in path.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                pending.append(target)
    return {"number" if kind == "integer" else kind for kind in types}


def _grammar(grammar: CallGrammar) -> str:
    def write(name: str, arguments: Document | None) -> str:
        start = json.dumps(_labelled(_FUNCTION, name))
        if arguments is None:
            return f"{start} {grammar.text_up_to(_FUNCTION_END)}"
        brackets = Brackets(start, "", json.dumps(_FUNCTION_END))
        return grammar.members(arguments, brackets, functools.partial(_member, grammar, arguments))

    start, stop = f"{grammar.opener(CALL_START)} {_NEWLINE}", grammar.marker(f"\n{CALL_END}")
    return grammar.one_or_more(f"{start} {grammar.any_function(write)} {stop}", _NEWLINE)


def _member(grammar: CallGrammar, arguments: Document, key: str, shape: Shape) -> str:
    label, end = _labelled(_PARAMETER, key), _VALUE_ENDS[0]
    head, types = json.dumps(label), _types_of(arguments.schema, key)
    texts = [value for value in shape.literals if isinstance(value, str)]
    if not shape.strings and not texts and "string" not in types:
        return f"{grammar.json_after({head: label}, arguments, key)} {json.dumps(end)} {_NEWLINE}"
    # Bare text cannot be held to a pattern, nor kept from looking like a value of another type.
    is_held = (
        "string" in types
        and not (shape.needs_check or shape.arrays or shape.objects)
        and all(string.is_plain for string in shape.strings)
        and all(shape.strings and number.is_plain for number in shape.numbers)
        and all(_PARAMETER_END not in it and _as_json(it, types).startswith('"') for it in texts)
    )
    if not is_held:
        grammar.permit_invalid()
    if shape.strings or not is_held:
        return f"{head} {grammar.rule(_TEXT_VALUE, '[lazy]')}"
    values = [
        literal((it if isinstance(it, str) else json.dumps(it)) + end) for it in shape.literals
    ]
    return f"{head} {grammar.terminal(' | '.join(values))} {_NEWLINE}"


def _labelled(tag: str, label: str) -> str:
    if not _LABEL.fullmatch(label) or not label:
        raise Inexpressible
    return f"{tag}{label}>\n"


QWEN3_CODER = ToolFormat(
    signs=(CALL_START, _FUNCTION, _PARAMETER),
    openers={CALL_START: _read_call},
    inner_markers=(CALL_END,),
    grammar=_grammar,
    interrupts_thought=(f"{CALL_START}\n{_FUNCTION}",),
)
