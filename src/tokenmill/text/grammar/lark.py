"""Writes a grammar in llguidance's Lark, and marks where JSON values begin in its text."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from tokenmill.text.reply.markers import pieces_of

MAX_GRAMMAR_BYTES = 1 << 20
_HEADER = "// marks: "
_Packed = tuple[list[Any], dict[str, tuple[str, int, str | None]]]


class TooLarge(Exception):
    def __str__(self) -> str:
        return f"it is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes"


class Mark(NamedTuple):
    """A value that is watched begins after some fixed text, which the grammar captures."""

    head: str  # Empty for a token, since nothing else is in the step that writes one.
    schema: Any
    key: str | None = None  # If the value is only this member of the schema's object.


class Lark:
    """Collects the rules of one grammar. Its methods return Lark expressions."""

    def __init__(self, name: str, added_ids: Mapping[str, int]) -> None:
        self._name, self._added_ids = name, added_ids
        self._names: dict[str, str] = {}  # By what follows the name.
        self._lines: list[str] = []
        self._size = self._num_names = 0
        self.marks: dict[str, Mark] = {}  # By the names of their captures.

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._size += len(name) + len(body)
        if self._size > MAX_GRAMMAR_BYTES:
            raise TooLarge
        self._lines.append(name + body)

    def rule(self, expression: str, options: str = "") -> str:
        return self._named(f"{options}: {expression}", is_terminal=False)

    def terminal(self, expression: str) -> str:
        return self._named(f": {expression}", is_terminal=True)

    def any_text(self) -> str:
        return self.terminal("/(?s:.*)/")

    def marker(self, text: str) -> str:
        ids = self._added_ids
        return " ".join(f"<[{ids[it]}]>" if it in ids else json.dumps(it) for it in pieces_of(text))

    def text_up_to(self, marker: str, schema: object = None) -> str:
        """Any text, and the marker. One that is a token also counts if it is written in pieces.

        With a schema, a watched value follows.
        """
        text = self.any_text()
        heads = {self.rule(f"{text} {json.dumps(marker)}", "[lazy]"): marker}
        if pieces_of(marker)[0] in self._added_ids:
            heads[f"{text} {self.marker(marker)}"] = self.head_of(marker)
        marked = [self.mark(each, head, schema) if schema else each for each, head in heads.items()]
        return self.rule(" | ".join(marked))

    def mark(self, expression: str, head: str, schema: object, key: str | None = None) -> str:
        """`expression` ends with the text `head`, or with a token if that is empty."""
        # With this prefix, llguidance reports a capture even if it equals the last.
        name = f"__LIST_APPEND:{self._name}_mark_{len(self.marks)}"
        self.marks[name] = Mark(head, schema, key)
        return self.rule(expression, f'[capture="{name}"]')

    def head_of(self, marker: str) -> str:
        """What `mark` needs to know of a marker that is written with its tokens."""
        last = pieces_of(marker)[-1]
        return "" if last in self._added_ids else last

    def _named(self, body: str, is_terminal: bool) -> str:
        if (key := f"{is_terminal}{body}") not in self._names:
            self._names[key] = self.new_name().upper() if is_terminal else self.new_name()
            self.define(self._names[key], body)
        return self._names[key]


def with_marks(grammar: str, marks: Mapping[str, Mark]) -> str:
    """A constraint travels as text, so its marks go with it, in a comment."""
    schemas = {id(mark.schema): mark.schema for mark in marks.values()}
    indices = {key: index for index, key in enumerate(schemas)}
    short = {name: mark._replace(schema=indices[id(mark.schema)]) for name, mark in marks.items()}
    header = json.dumps([list(schemas.values()), short], ensure_ascii=False)
    return f"{_HEADER}{header}\n{grammar}" if marks else grammar


def split_marks(text: str) -> tuple[str, dict[str, Mark]]:
    """The inverse of `with_marks`. A comment that is not one of its own stays a comment."""
    header, _, grammar = text.partition("\n")
    if header.startswith(_HEADER) and len(header) <= 4 * MAX_GRAMMAR_BYTES:
        with contextlib.suppress(ValueError, IndexError, RecursionError):
            schemas, marks = msgspec.json.decode(header.removeprefix(_HEADER), type=_Packed)
            return grammar, {
                name: Mark(head, schemas[index], key) for name, (head, index, key) in marks.items()
            }
    return text, {}


def as_regex(pattern: str, ascii_classes: str = "") -> str:
    from llguidance import regex_to_lark  # Late, to keep the launch short.

    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def literal(text: str) -> str:
    # JSON allows a bare DEL, and Lark does not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
