"""What each value of a document may be, in terms that a grammar can follow.

A shape never leaves out a valid value, except that an object that lists properties is closed.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenmill.text.grammar.schema.formats import has_fixed_end
from tokenmill.text.grammar.schema.nodes import (
    NOTHING,
    SchemaProblem,
    SchemaReader,
    Subschema,
    identity,
)
from tokenmill.text.grammar.schema.numbers import Number, number_of
from tokenmill.text.grammar.schema.parts import (
    Parts,
    Splitter,
    is_skipped,
    listed_values,
    required_of,
    types_of,
)
from tokenmill.text.grammar.schema.patterns import spelt_out
from tokenmill.text.grammar.schema.strings import String, string_of
from tokenmill.text.grammar.schema.work import MAX_WORK, Work

if TYPE_CHECKING:  # Most schemas need no validator, and its import takes time.
    from tokenmill.text.grammar.schema.validator import Validator

MAX_PROPERTIES = 5000  # Of one object.
MAX_TRACKED = 63  # Keys or items that a grammar can tick off: llguidance counts no more bits.
_MAX_SHAPES = 50_000
_MAX_RANGE = 1024  # Integers that are listed for a set.
_UNBOUNDED = 2**31
_OF_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")
_SELF_EVIDENT = frozenset({"type", "enum", "allOf", "anyOf", "oneOf"})


@dataclass(eq=False, slots=True, repr=False)
class Shape:
    """What one value may be: any of these literals, strings, numbers, arrays and objects."""

    nodes: Parts
    literals: list[Any] = field(default_factory=list)  # Scalars.
    strings: list[String] = field(default_factory=list)
    numbers: list[Number] = field(default_factory=list)
    arrays: list["Array"] = field(default_factory=list)
    objects: list["Object"] = field(default_factory=list)
    needs_check: bool = False  # It allows too much, so the validator must see the value.
    has_fixed_end: bool = True  # None of its strings is the start of another.

    def __bool__(self) -> bool:
        """Whether any value fits."""
        return bool(self.literals or self.strings or self.numbers or self.arrays or self.objects)

    def only_values(self) -> list[Any] | None:
        """All of its values, if they are scalars and few."""
        if self.strings or self.arrays or self.objects:
            return None
        values = list(self.literals)
        for number in self.numbers:
            least, most = number.least, number.most
            if number.step != 1 or least is None or most is None or most - least >= _MAX_RANGE:
                return None
            values += range(int(least), int(most) + 1)
        return values


@dataclass(eq=False, slots=True, repr=False)
class Array:
    prefix: list[Shape]
    rest: Shape
    least: int
    most: int | None
    is_unique: bool

    def item(self, index: int) -> Shape:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def set_values(self) -> list[Any] | None:
        """What its items can be, if it is a set of few scalars."""
        return self.rest.only_values() if self.is_unique and not self.prefix else None

    def tracked_values(self) -> list[Any] | None:
        """The same, if the grammar itself can keep them from repeating."""
        values = self.set_values()
        return values if values and len(set(map(identity, values))) <= MAX_TRACKED else None


@dataclass(eq=False, slots=True, repr=False)
class OtherKeys:
    """Keys that are not listed, and their value."""

    key: Shape
    value: Shape
    but_not: list[str]  # Patterns.


@dataclass(eq=False, slots=True, repr=False)
class Object:
    members: dict[str, Shape]
    listed: list[str]  # The members, and the keys that may not occur.
    required: list[str]
    others: list[OtherKeys]
    least: int
    most: int | None


class Compilation:
    """What the schemas of one constraint share, so that their limits are joint."""

    def __init__(self) -> None:
        self.splitter = Splitter()

    @functools.cached_property
    def validator(self) -> "Validator":
        from tokenmill.text.grammar.schema.validator import Validator

        return Validator()


class Document:
    """A schema, compiled. Raises `SchemaProblem`."""

    def __init__(self, schema: Any, compilation: Compilation) -> None:
        self.schema = schema
        self._compilation, self._splitter = compilation, compilation.splitter
        self._shapes: dict[frozenset[Subschema], Shape] = {}
        self._pending: list[Shape] = []
        self._key_nodes: dict[str, Subschema] = {}  # By pattern.
        self.root = self._shape([SchemaReader(schema).read()])
        while self._pending:
            shape = self._pending.pop()
            for parts in self._splitter.options(shape.nodes):
                self._add_option(shape, parts)
        _prune(list(self._shapes.values()))
        if not self.root:
            raise SchemaProblem("no value can satisfy it")
        self.shapes = _reachable(self.root)
        self.is_exact = all(map(_is_exact, self.shapes))
        may_repeat_keys = any(each.others for shape in self.shapes for each in shape.objects)
        self.needs_watch = may_repeat_keys or not self.is_exact
        if not self.is_exact:
            for shape in self.shapes:
                # Each part of a value may pass under another of the alternatives.
                shape.needs_check |= len(shape.arrays) > 1 or len(shape.objects) > 1
            self.validator.add(node for shape in self.shapes for node in shape.nodes)

    @property
    def validator(self) -> "Validator":
        return self._compilation.validator

    def _shape(self, nodes: Iterable[Subschema]) -> Shape:
        parts = tuple(node for node in dict.fromkeys(nodes) if node.keywords)
        self._splitter.spend(1 + len(parts))
        if (key := frozenset(parts)) not in self._shapes:
            if len(self._shapes) == _MAX_SHAPES:
                raise SchemaProblem(f"it has more than {_MAX_SHAPES:,} different parts")
            self._shapes[key] = Shape(parts)
            self._pending.append(self._shapes[key])
        return self._shapes[key]

    def _add_option(self, shape: Shape, parts: Parts) -> None:
        keywords, types = [part.keywords for part in parts], types_of(parts)
        is_wide = is_skipped(parts) or any(
            "not" in part.keywords
            or "if" in part.keywords
            or ("oneOf" in part.keywords and not self._splitter.is_exclusive(part))
            for part in parts
        )
        if (values := listed_values(parts)) is not None:
            self._splitter.spend(len(values) // 8)
            if values and (is_wide or any(each.keys() - _SELF_EVIDENT for each in keywords)):
                values = self._valid_among(values, shape.nodes)
            for value in values:
                self._add_value(shape, value, may_be_float="number" in types)
            return
        shape.needs_check |= is_wide
        shape.literals += [None] * ("null" in types) + [True, False] * ("boolean" in types)
        if "string" in types and (string := string_of(keywords)):
            shape.strings.append(string)
            shape.needs_check |= not string.is_exact
            shape.has_fixed_end &= any(map(has_fixed_end, keywords))
        if "integer" in types and (number := number_of(keywords, "number" not in types)):
            shape.numbers.append(number)
            shape.needs_check |= not number.is_exact
        if "array" in types:
            self._add_array(shape, parts)
        if "object" in types:
            self._add_object(shape, parts)

    def _valid_among(self, values: list[Any], nodes: Parts) -> list[Any]:
        self.validator.add(nodes)
        work = Work(MAX_WORK)
        valid = [value for value in values if self.validator.is_valid(nodes, value, work)]
        self._splitter.spend((MAX_WORK - work.left) // 25)
        if work.left < 0:
            raise SchemaProblem("its listed values take too much work to check")
        return valid

    def _add_value(self, shape: Shape, value: Any, may_be_float: bool) -> None:
        def only(item: object) -> Shape:
            return self._shape([Subschema({"enum": [item]})])

        never = self._shape([NOTHING])
        if isinstance(value, list):
            shape.arrays.append(Array(list(map(only, value)), never, len(value), None, False))
        elif isinstance(value, dict):
            members = {key: only(item) for key, item in value.items()}
            shape.objects.append(Object(members, list(value), list(value), [], 0, None))
        elif type(value) in (int, float) and value == int(value) and abs(value) <= 2**53:
            shape.literals += [int(value), float(value)] if may_be_float else [int(value)]
        else:
            shape.literals.append(value)

    def _add_array(self, shape: Shape, parts: Parts) -> None:
        def item(index: int) -> Shape:
            nodes: list[Subschema] = []
            for part in parts:
                prefix = part.keywords.get("prefixItems", [])
                nodes += prefix[index : index + 1] or part.below("items")
            return self._shape(nodes)

        length = max((len(part.keywords.get("prefixItems", ())) for part in parts), default=0)
        least, most = _limits(parts, "Items")
        is_unique = any(part.keywords.get("uniqueItems") for part in parts)
        for part in parts:
            if "contains" in part.keywords:
                least = max(least, part.keywords.get("minContains", 1))
        shape.arrays.append(
            Array(list(map(item, range(length))), item(length), least, most, is_unique)
        )
        shape.needs_check |= _has(parts, "contains", "unevaluatedItems")

    def _add_object(self, shape: Shape, parts: Parts) -> None:
        related, required = self._splitter.related(parts), required_of(parts)
        names = [node for part in parts for node in part.below("propertyNames")]
        keys = _mentioned_keys(related)
        if len(keys) > MAX_PROPERTIES:
            raise SchemaProblem(
                f"an object has {len(keys):,} properties; the limit is {MAX_PROPERTIES:,}"
            )
        least, most = _limits(parts, "Properties")
        is_open = least > len(keys) or not _is_closed(parts, related)
        if is_open:
            keys = _mentioned_keys(parts)
        for part in parts:
            for pattern in part.keywords.get("patternProperties", ()):
                keys = list(dict.fromkeys(keys + (spelt_out(pattern) or [])))
        only_names = self._only_names(names)
        if only_names is not None and is_open:
            keys = list(dict.fromkeys(keys + only_names))
        allowed = self._valid_among(keys, tuple(names)) if names and keys else keys
        members = {key: self._shape(self._nodes_under(parts, key)) for key in allowed}
        others = [] if only_names is not None and is_open else self._others(parts, names, is_open)
        shape.objects.append(Object(members, keys, required, others, least, most))
        has_patterns = any(part.keywords.get("patternProperties") for part in parts)
        shape.needs_check |= (
            _has(parts, "dependentRequired", "dependentSchemas", "unevaluatedProperties")
            # One lexeme cannot tell such keys apart, nor one rule count them.
            or (has_patterns and bool(others) and len(others) + len(keys) > 1)
            or bool(others and keys and (names or least or most is not None))
            or (len(keys) > MAX_TRACKED and bool(least or most is not None))
        )

    def _only_names(self, names: list[Subschema]) -> list[str] | None:
        """The keys that `propertyNames` lists, if it does."""
        found: list[str] = []
        for parts in self._splitter.options(names):
            if (values := listed_values(parts)) is None:
                return None
            found += (value for value in values if isinstance(value, str))
        return found if len(found) <= MAX_PROPERTIES else None

    def _nodes_under(self, parts: Parts, key: str) -> list[Subschema]:
        nodes: list[Subschema] = []
        self._splitter.spend(len(parts))
        for part in parts:
            own = [node] if (node := part.keywords.get("properties", {}).get(key)) else []
            for pattern, node in part.keywords.get("patternProperties", {}).items():
                if self._valid_among([key], (self._key_node(pattern),)):
                    own.append(node)
            nodes += own or part.below("additionalProperties")
        return nodes

    def _key_node(self, pattern: str) -> Subschema:
        if pattern not in self._key_nodes:
            self._key_nodes[pattern] = Subschema({"pattern": pattern})
        return self._key_nodes[pattern]

    def _others(self, parts: Parts, names: list[Subschema], is_open: bool) -> list[OtherKeys]:
        patterned = [part for part in parts if part.keywords.get("patternProperties")]
        rest = {part: list(part.below("additionalProperties")) for part in parts}
        of_any_key = [node for part in parts if part not in patterned for node in rest[part]]
        others, patterns = [], []
        for part in patterned:
            for pattern, node in part.keywords["patternProperties"].items():
                if spelt_out(pattern):  # Those keys are listed.
                    continue
                key = self._shape([_STRING, self._key_node(pattern), *names])
                others.append(OtherKeys(key, self._shape([node, *of_any_key]), []))
                patterns.append(pattern)
        nodes = [node for each in rest.values() for node in each]
        if is_open and NOTHING not in nodes:
            others.append(OtherKeys(self._shape([_STRING, *names]), self._shape(nodes), patterns))
        return others


_STRING = Subschema({"type": ["string"]})


def _has(parts: Parts, *keywords: str) -> bool:
    return any(part.keywords.get(keyword) for part in parts for keyword in keywords)


def _limits(parts: Parts, kind: str) -> tuple[int, int | None]:
    least = max((part.keywords.get(f"min{kind}", 0) for part in parts), default=0)
    most = min((part.keywords.get(f"max{kind}", _UNBOUNDED) for part in parts), default=_UNBOUNDED)
    if least >= _UNBOUNDED:
        raise SchemaProblem(f"min{kind} is too large")
    return least, most if most < _UNBOUNDED else None


def _mentioned_keys(nodes: Iterable[Subschema]) -> list[str]:
    keys: list[str] = []
    for node in nodes:
        for keyword in ("properties", "required", "dependentRequired", "dependentSchemas"):
            keys += node.keywords.get(keyword, ())
        for needed in node.keywords.get("dependentRequired", {}).values():
            keys += needed
    return list(dict.fromkeys(keys))


def _is_closed(parts: Parts, related: list[Subschema]) -> bool:
    """An object that lists properties gets no others, so that a model cannot invent keys."""
    rules = (it for node in related for it in node.below(*_OF_OTHER_KEYS))
    return (
        any(node.keywords.get("properties") and not node.is_condition for node in parts)
        and all(rule is NOTHING for rule in rules)
        and all(node in parts for node in related if "patternProperties" in node.keywords)
    )


def _needs(option: Array | Object) -> list[Shape] | None:
    """The shapes that it cannot do without. None if it is impossible anyway."""
    if option.most is not None and option.least > option.most:
        return None
    if isinstance(option, Array):
        values = option.set_values()
        if values is not None and option.least > len(set(map(identity, values))):
            return None
        return option.prefix[: option.least] + [option.rest] * (option.least > len(option.prefix))
    if option.most is not None and len(option.required) > option.most:
        return None
    if not option.others and option.least > len(option.members):
        return None
    if not option.members.keys() >= set(option.required):
        return None
    needs = [option.members[key] for key in option.required]
    if option.least > len(option.members) and len(option.others) == 1:
        needs += [option.others[0].key, option.others[0].value]
    return needs


def _prune(shapes: list[Shape]) -> None:
    """Takes out what has no value, such as an endless recursion: each would be a dead end."""
    waiting: dict[Shape, list[tuple[Shape, Array | Object]]] = defaultdict(list)
    missing: dict[Array | Object, int] = {}
    ready = [shape for shape in shapes if shape.literals or shape.strings or shape.numbers]
    for shape in shapes:
        options: list[Array | Object] = [*shape.arrays, *shape.objects]
        for option in options:
            needs = _needs(option)
            missing[option] = 1 if needs is None else len(set(needs))
            ready += [] if missing[option] else [shape]
            for needed in set(needs or ()):
                waiting[needed].append((shape, option))
    while ready:
        for shape, option in waiting.pop(ready.pop(), ()):
            missing[option] -= 1
            ready += [] if missing[option] else [shape]
    for shape in shapes:
        shape.arrays = [each for each in shape.arrays if not missing[each]]
        shape.objects = [each for each in shape.objects if not missing[each]]
    for shape in shapes:
        for array in shape.arrays:
            items = [*array.prefix, array.rest]
            if (end := next((i for i, item in enumerate(items) if not item), None)) is not None:
                array.most = end if array.most is None else min(array.most, end)
            array.prefix = array.prefix[: array.most]
        for each in shape.objects:
            each.members = {key: value for key, value in each.members.items() if value}
            each.others = [other for other in each.others if other.key and other.value]
            shape.needs_check |= not each.others and each.least > len(each.members)


def _reachable(root: Shape) -> list[Shape]:
    found, seen = [root], {root}
    for shape in found:
        children = [item for array in shape.arrays for item in (*array.prefix, array.rest)]
        for each in shape.objects:
            children += each.members.values()
            children += (part for other in each.others for part in (other.key, other.value))
        new = [child for child in dict.fromkeys(children) if child and child not in seen]
        found += new
        seen.update(new)
    return found


def _is_exact(shape: Shape) -> bool:
    """Whether its grammar allows only valid values, apart from objects that repeat a key."""
    return not (
        shape.needs_check
        or any(each.is_unique and not each.tracked_values() for each in shape.arrays)
        or any(len(each.members) > MAX_TRACKED for each in shape.objects)
    )


def as_json(value: object) -> str:
    """A scalar as JSON, with no escape that it can do without."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
