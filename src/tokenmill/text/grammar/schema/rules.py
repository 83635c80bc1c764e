"""Shapes as rules of a grammar. Keys come in any order, each at most once."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.text.grammar.lark import Lark, as_regex, literal
from tokenmill.text.grammar.schema.nodes import SchemaProblem, identity
from tokenmill.text.grammar.schema.numbers import Number
from tokenmill.text.grammar.schema.patterns import as_whole
from tokenmill.text.grammar.schema.shapes import (
    MAX_TRACKED,
    Array,
    Object,
    OtherKeys,
    Shape,
    as_json,
)
from tokenmill.text.grammar.schema.strings import String
from tokenmill.utils.cancellation import check_cancelled

MAX_KINDS_OF_MEMBER = 480  # In one object. Each takes some of the parser's items at one position.
# Between two tokens of JSON: enough to pretty-print, and too little to loop in.
WHITESPACE = r" |\n[ \t]{0,40}"
_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_STRING = rf'/"(?:{_CHARACTER}|\\["\\bfnrt]|\\u00(?:[01][0-9a-fA-F]|7[fF]))*"/'


@dataclass(frozen=True, slots=True)
class Brackets:
    """The punctuation of a list or an object, as Lark expressions."""

    opener: str
    separator: str
    closer: str


class JsonRules:
    """Writes JSON. A format that spells keys or strings otherwise overrides those methods."""

    def __init__(self, lark: Lark, whitespace: str | None = WHITESPACE) -> None:
        self.lark = lark
        self._space = ""
        if whitespace:
            # Whitespace is part of the punctuation's lexemes, which spares the parser.
            pattern = f"/{WHITESPACE}/"
            if whitespace != WHITESPACE:
                pattern = rf"{as_regex(whitespace)} & /[ \t\r\n]*/"
            self._space = lark.terminal(pattern) + "?"
        self._names: dict[Shape, str] = {}
        self._pending: list[Shape] = []

    def value(self, shape: Shape) -> str:
        name = self._name(shape)
        while self._pending:  # A chain of shapes may be longer than Python's stack.
            check_cancelled()
            shape = self._pending.pop()
            options = [*self.scalars(shape), *map(self._array, shape.arrays)]
            options += map(self._object, shape.objects)
            self.lark.define(self._names[shape], f": {' | '.join(dict.fromkeys(options))}")
        return name

    def scalars(self, shape: Shape) -> list[str]:
        listed = [self.literals(shape.literals)] if shape.literals else []
        return [*listed, *map(self.string, shape.strings), *map(self._number, shape.numbers)]

    def literals(self, values: Sequence[Any]) -> str:
        """One terminal, since the parser limits how many rules may be alive at once."""
        return self.lark.terminal(" | ".join(dict.fromkeys(literal(as_json(it)) for it in values)))

    def string(self, string: String) -> str:
        return self.lark.terminal(_STRING) if string.is_plain else self._lexeme(string.schema)

    def keys(self, keys: Sequence[str]) -> str:
        """Any one of them, and what comes between it and its value."""
        written = literal(as_json(keys[0])) if len(keys) == 1 else self.literals(keys)
        return f"{written} {self._spaced(':')}"

    def other_keys(self, other: OtherKeys, listed: list[str]) -> str:
        if other.key.literals or not all(it.is_plain for it in other.key.strings):
            return f"{self._name(other.key)} {self._spaced(':')}"
        excluded = [self.literals(listed)] if listed else []
        for whole in filter(None, map(as_whole, other.but_not)):
            if _compiles(regex := as_regex(whole, "dw")):
                excluded.append(f'("\\"" ({regex} & /{_CHARACTER}*/) "\\"")')
        key = " & ~".join([self.lark.terminal(_STRING), *excluded])
        return f"{self.lark.terminal(key)} {self._spaced(':')}"

    def in_any_order(
        self,
        brackets: Brackets,
        items: Sequence[str],
        num_required: int = 0,
        least: int = 0,
        most: int | None = None,
        repeated: str = "",
    ) -> str:
        """Each item at most once, the first few for certain, and `repeated` anywhere among them.

        A rule's parameter has a bit for each item that has been written.
        """
        lark, opener, separator = self.lark, brackets.opener, brackets.separator
        count = len(items)
        most = count if most is None else min(most, count)
        item, after = lark.new_name(), lark.new_name()
        more = f"({separator} {repeated})* " if repeated else ""
        has_room = f"bit_count_lt([{num_required}:{count}], {most - num_required})"
        options = []
        for bit, each in enumerate(items):
            is_limited = most < count and bit >= num_required
            condition = f"and(bit_clear({bit}), {has_room})" if is_limited else f"bit_clear({bit})"
            options.append(f"{each} {more}{after}::set_bit({bit}) %if {condition}")
        lark.define(item, "::_: " + " | ".join(options))
        may_end = f"bit_count_ge(_, {least})"
        if num_required:
            may_end = f"and({may_end}, is_ones([0:{num_required}]))"
        lark.define(
            after,
            f"::_: {brackets.closer} %if {may_end} "
            f"| {separator} {item}::_ %if bit_count_lt(_, {most})",
        )
        starts = [f"{item}::0x0"] * bool(most) + [brackets.closer] * (not least + num_required)
        starts += [f"{repeated} {more}{after}::0x0"] if repeated else []
        return f"{opener} ({' | '.join(starts)})"

    def _name(self, shape: Shape) -> str:
        if shape not in self._names:
            if shape.arrays or shape.objects:
                self._names[shape] = self.lark.new_name()
                self._pending.append(shape)
            else:
                self._names[shape] = self.lark.rule(" | ".join(self.scalars(shape)))
        return self._names[shape]

    def _number(self, number: Number) -> str:
        schema = number.as_schema()
        return self._lexeme(schema) if schema else self.lark.terminal(number.as_terminal())

    def _lexeme(self, schema: dict[str, Any]) -> str:
        schema = schema | {"x-guidance": {"whitespace_flexible": False}}
        return self.lark.rule(f"%json {json.dumps(schema)}")

    def _spaced(self, mark: str) -> str:
        before, after = (self._space * (mark not in ends) for ends in ("[{", "]}"))
        return self.lark.terminal(f'{before} "{mark}" {after}')

    def _brackets(self, opener: str, closer: str) -> Brackets:
        return Brackets(self._spaced(opener), self._spaced(","), self._spaced(closer))

    def _array(self, array: Array) -> str:
        brackets, least, most = self._brackets("[", "]"), array.least, array.most
        if (values := array.tracked_values()) and most != 0:
            spellings = defaultdict(list)
            for value in values:
                spellings[identity(value)].append(value)
            items = list(map(self.literals, spellings.values()))
            return self.in_any_order(brackets, items, 0, least, most)
        rest = ""
        if most is None or most > len(array.prefix):
            num_before = len(array.prefix)
            rest = self._list(
                self._name(array.rest), least - num_before, most and most - num_before
            )
        for index, item in reversed(list(enumerate(array.prefix))):
            later = f"({brackets.separator} {rest}){'?' * (index + 1 >= least)}" if rest else ""
            rest = self.lark.rule(f"{self._name(item)} {later}")
        return _enclosed(brackets, rest, may_be_empty=not least)

    def _list(self, item: str, least: int, most: int | None) -> str:
        """Items between commas. There is at least one, whatever `least` is."""
        if most == 1:
            return item
        times = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f"{item} ({self._spaced(',')} {item}){'*' if times == '{0,}' else times}"

    def _object(self, shape: Object) -> str:
        brackets, members = self._brackets("{", "}"), shape.members
        if shape.most == 0:
            return _enclosed(brackets, "", may_be_empty=True)
        repeated = [
            f"{self.other_keys(other, shape.listed)} {self._name(other.value)}"
            for other in shape.others
        ]
        if len(members) > MAX_TRACKED:  # The watch keeps track of these instead.
            alike = defaultdict(list)
            for key, value in members.items():
                alike[self._name(value)].append(key)
            if len(alike) > MAX_KINDS_OF_MEMBER:
                raise SchemaProblem(
                    f"an object's properties have {len(alike):,} different schemas; "
                    f"the limit is {MAX_KINDS_OF_MEMBER}"
                )
            repeated += (f"{self.keys(keys)} {value}" for value, keys in alike.items())
        any_other = self.lark.rule(" | ".join(repeated)) if repeated else ""
        if not 0 < len(members) <= MAX_TRACKED:
            least = max(shape.least, len(shape.required))
            listing = any_other and self._list(any_other, least, shape.most)
            return _enclosed(brackets, listing, may_be_empty=not least)
        keys = dict.fromkeys([*shape.required, *members])
        items = [f"{self.keys([key])} {self._name(members[key])}" for key in keys]
        least = 0 if any_other else shape.least
        return self.in_any_order(brackets, items, len(shape.required), least, shape.most, any_other)


def _compiles(regex: str) -> bool:
    from llguidance import LLMatcher  # Late, to keep the launch short.

    return len(regex) < 2000 and not LLMatcher.validate_grammar(f"start: {regex}")


def _enclosed(brackets: Brackets, inside: str, may_be_empty: bool) -> str:
    inside = f"({inside})?" if inside and may_be_empty else inside
    return f"{brackets.opener} {inside} {brackets.closer}"
