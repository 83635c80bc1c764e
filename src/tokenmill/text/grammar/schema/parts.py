"""Takes `allOf`, `anyOf`, `oneOf` and `if` apart.

A value fits some schemas if it fits all the parts of one of their options. The other keywords of
each part can then be read as if they stood alone.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from tokenmill.text.grammar.schema.nodes import (
    IN_PLACE,
    NOTHING,
    TYPES,
    SchemaProblem,
    Subschema,
    identity,
)
from tokenmill.utils.cancellation import check_cancelled

Parts: TypeAlias = tuple[Subschema, ...]

_MAX_COMBINATIONS = 64  # Of several unions. One that would make more is left to the validator.
_MAX_COMPARED = 16  # Branches of a `oneOf`, each with every other.
_MAX_DEPTH = 128
_MAX_STEPS = 500_000


class Splitter:
    def __init__(self) -> None:
        self._options: dict[Subschema, list[Parts]] = {}
        self._exclusive: dict[Subschema, bool] = {}
        self._num_steps = 0

    def spend(self, num_steps: int) -> None:
        check_cancelled()
        self._num_steps += num_steps
        if self._num_steps > _MAX_STEPS:
            raise SchemaProblem("its parts combine in too many ways")

    def options(self, nodes: Iterable[Subschema], depth: int = 0) -> list[Parts]:
        found: list[Parts] = [()]
        for node in nodes:
            found = self._combined(found, self._options_of(node, depth), node)
        return found

    def is_exclusive(self, node: Subschema) -> bool:
        """Whether it is plain that no value fits two branches of its `oneOf`."""
        if node not in self._exclusive:
            branches = [self.options([branch]) for branch in node.below("oneOf")]
            self._exclusive[node] = (
                _are_disjoint(map(_values_of, branches))
                or _are_disjoint(map(_kinds_of, branches))
                or self._have_a_tag(branches)
            )
        return self._exclusive[node]

    def related(self, parts: Parts) -> list[Subschema]:
        """The parts, and the branches and conditions that say more of an object that they list."""
        found = dict.fromkeys(parts)
        pending = [part for part in parts if _describes_beside_branches(part)]
        while pending:
            for node in pending.pop().below(*IN_PLACE):
                self.spend(1)
                if node not in found:
                    found[node] = None
                    pending.append(node)
        return list(found)

    def _options_of(self, node: Subschema, depth: int) -> list[Parts]:
        if node in self._options:
            return self._options[node]
        if depth > _MAX_DEPTH:
            raise SchemaProblem("its references are nested too deeply, or go round in a circle")
        keywords, depth = node.keywords, depth + 1
        unions: list[list[Parts]] = [[(each,)] for each in node.below("allOf")]
        if "anyOf" in keywords:
            unions.append([(each,) for each in keywords["anyOf"]])
        if "oneOf" in keywords:
            unions.append(_excluding_each_other(keywords["oneOf"]))
        if "not" in keywords:
            unions.append([tuple(_negation(keywords["not"]))])
        if "if" in keywords:
            otherwise = (*_negation(keywords["if"]), *node.below("else"))
            unions.append([tuple(node.below("if", "then")), otherwise])
        found: list[Parts] = [(node,)]
        if "not" in keywords and not keywords["not"].keywords:  # It is zod's `never`.
            found = [(NOTHING,)]
        for union in unions:
            branches = [parts for branch in union for parts in self.options(branch, depth)]
            found = self._combined(found, branches, node)
        self._options[node] = found
        return found

    def _combined(self, left: list[Parts], right: list[Parts], node: Subschema) -> list[Parts]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > _MAX_COMBINATIONS:
            right = [(node, _LEFT_OPEN)]
        self.spend(sum(map(len, left)) * len(right) + sum(map(len, right)) * len(left))
        return [tuple(dict.fromkeys(a + b)) for a, b in itertools.product(left, right)]

    def _have_a_tag(self, branches: list[list[Parts]]) -> bool:
        every = [parts for branch in branches for parts in branch]
        if not every or any(types_of(parts) != {"object"} for parts in every):
            return False
        self.spend(len(every) * len(required_of(every[0])))

        def tags(branch: list[Parts], key: str) -> set[object] | None:
            found = (self.options(_listed_under(parts, key)) for parts in branch)
            return _values_of(list(itertools.chain.from_iterable(found)))

        keys = set.intersection(*(set(required_of(parts)) for parts in every))
        return any(_are_disjoint(tags(branch, key) for branch in branches) for key in sorted(keys))


# Stands for the branches that were skipped, whose keys must not be shut out.
_LEFT_OPEN = Subschema({"additionalProperties": Subschema()})


def is_skipped(parts: Parts) -> bool:
    return _LEFT_OPEN in parts


def types_of(parts: Parts) -> set[str]:
    types = set(TYPES)
    for part in parts:
        named = part.keywords.get("type", TYPES)
        types &= {*named, *(["integer"] if "number" in named else [])}
    return types


def type_of(value: object) -> str:
    if isinstance(value, float) and not value.is_integer():
        return "number"
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "integer")


def required_of(parts: Iterable[Subschema]) -> list[str]:
    return list(dict.fromkeys(key for part in parts for key in part.keywords.get("required", ())))


def listed_values(parts: Parts) -> list[object] | None:
    """Those that every `enum` and `type` allows. None if there is no `enum`."""
    lists = [part.keywords["enum"] for part in parts if "enum" in part.keywords]
    if not lists:
        return None
    types, others = types_of(parts), [set(map(identity, each)) for each in lists[1:]]
    values = {identity(value): value for value in lists[0] if type_of(value) in types}
    return [value for key, value in values.items() if all(key in other for other in others)]


def _listed_under(parts: Parts, key: str) -> Iterator[Subschema]:
    for part in parts:
        if node := part.keywords.get("properties", {}).get(key):
            yield node


def _describes_beside_branches(node: Subschema) -> bool:
    keywords = node.keywords
    num_pieces = len(keywords.get("allOf", ())) + ("anyOf" in keywords) + ("oneOf" in keywords)
    own = ("properties", "if", "dependentSchemas", "unevaluatedProperties")
    return num_pieces > 1 or any(name in keywords for name in own)


def _excluding_each_other(branches: list[Subschema]) -> list[Parts]:
    few = branches if len(branches) <= _MAX_COMPARED else []
    negations = [(index, node) for index, each in enumerate(few) for node in _negation(each)]
    return [
        (branch, *(node for other, node in negations if other != index))
        for index, branch in enumerate(branches)
    ]


def _negation(condition: Subschema) -> list[Subschema]:
    """For a test of one property, what its failing means. That keeps the model from dead ends."""
    keywords = condition.keywords
    if keywords.keys() == {"required"} and len(keywords["required"]) == 1:
        return [Subschema({"properties": {keywords["required"][0]: NOTHING}}, is_condition=True)]
    if (
        not keywords.keys() <= {"properties", "required"}
        or len(keywords.get("properties", ())) != 1
    ):
        return []
    ((key, test),) = keywords["properties"].items()
    if keywords.get("required", [key]) != [key]:
        return []
    present = {} if "required" in keywords else {"required": [key]}
    return [
        Subschema({"properties": {key: Subschema({"not": test})}, **present}, is_condition=True)
    ]


def _values_of(options: list[Parts]) -> set[object] | None:
    found: set[object] = set()
    for parts in options:
        if (values := listed_values(parts)) is None:
            return None
        found.update(map(identity, values))
    return found


def _kinds_of(options: list[Parts]) -> set[object]:
    found: set[object] = set()
    for parts in options:
        values = listed_values(parts)
        found.update(types_of(parts) if values is None else map(type_of, values))
    return found


def _are_disjoint(sets: Iterable[set[object] | None]) -> bool:
    seen: set[object] = set()
    for each in sets:
        if each is None or not seen.isdisjoint(each):
            return False
        seen |= each
    return True
