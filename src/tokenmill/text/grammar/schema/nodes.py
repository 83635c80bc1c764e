"""A caller's JSON schema as a graph: checked, its references resolved, in draft 2020-12's words."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from tokenmill.text.grammar.schema.formats import restated
from tokenmill.text.grammar.schema.patterns import respelt
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.unicode import excerpt

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# The keywords that hold one schema, a list of them, and schemas by name.
_OF_ONE = (
    *("not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_OF_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
CONDITIONS = ("not", "if", "then", "else", "dependentSchemas")
IN_PLACE = ("allOf", "anyOf", "oneOf", *CONDITIONS)  # They describe the same value as their parent.
_BASE = "https://schema.invalid/"  # Only a name: nothing is ever fetched.


class SchemaProblem(Exception):
    """Why a schema cannot be enforced."""


@dataclass(eq=False, slots=True, repr=False)
class Subschema:
    """Only keywords that assert something. `$ref` has become `allOf`, and `const` `enum`."""

    keywords: dict[str, Any] = field(default_factory=dict)
    is_condition: bool = False  # It is under `if`, `not` or the like, so closes no object.

    def below(self, *keywords: str) -> Iterator["Subschema"]:
        for keyword in keywords:
            match self.keywords.get(keyword):
                case Subschema() as node:
                    yield node
                case list(nodes):
                    yield from nodes
                case dict(nodes):
                    yield from nodes.values()

    def is_leaf(self) -> bool:
        return not any(map(holds_schemas, self.keywords))


NOTHING = Subschema({"enum": []})


def holds_schemas(keyword: str) -> bool:
    return keyword in _OF_ONE or keyword in _OF_LIST or keyword in _BY_NAME


def identity(value: object) -> object:
    """Equal for two values that JSON Schema takes for equal, such as 1 and 1.0 but not true."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return (bool, value) if isinstance(value, bool) else value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_COUNTS = [
    end + kind for end in ("min", "max") for kind in ("Length", "Items", "Contains", "Properties")
]
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_COUNTS, _is_count),
    **dict.fromkeys(_BOUNDS, _is_number),
    **dict.fromkeys(_OF_ONE, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(_OF_LIST, lambda value: isinstance(value, list)),
    **dict.fromkeys(_BY_NAME, lambda value: isinstance(value, dict)),
    "type": lambda value: _is_names(value) and bool(value) and set(value) <= set(TYPES),
    "enum": lambda value: isinstance(value, list),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "pattern": lambda value: isinstance(value, str),
    "format": lambda value: isinstance(value, str),
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _is_names,
    "dependentRequired": lambda value: (
        isinstance(value, dict) and all(map(_is_names, value.values()))
    ),
}
_SAYS_SOMETHING = frozenset(
    [*_WELL_FORMED, "const", "dependencies", "$dynamicRef", "$recursiveRef"]
)


class SchemaReader:
    def __init__(self, root: object) -> None:
        self._root = root
        self._named: dict[str, object] = {_BASE: root}  # By `$id` and by `$anchor`.
        self._bases: dict[int, str] = {}
        self._nodes: dict[object, Subschema] = {}
        self._pending: list[tuple[Subschema, dict[str, Any]]] = []

    def read(self) -> Subschema:
        self._index(self._root, _BASE)
        root = self._node(self._root, False)
        while self._pending:  # A chain of references may be longer than Python's stack.
            check_cancelled()
            self._fill(*self._pending.pop())
        return root

    def _index(self, schema: object, base: str) -> None:
        if isinstance(schema, list):
            for item in schema:
                self._index(item, base)
        if not isinstance(schema, dict):
            return
        if isinstance(name := schema.get("$id"), str):
            self._named[_joined(base, name).removesuffix("#")] = schema
            base = _joined(base, name).partition("#")[0]
        if isinstance(anchor := schema.get("$anchor"), str):
            self._named[f"{base}#{anchor}"] = schema
        self._bases[id(schema)] = base
        for keyword, value in schema.items():
            if keyword in (*_BY_NAME, "$defs", "definitions", "dependencies"):
                self._index(list(value.values()) if isinstance(value, dict) else None, base)
            elif holds_schemas(keyword) or keyword == "additionalItems":
                self._index(value, base)

    def _node(self, schema: object, is_condition: bool) -> Subschema:
        """Equal leaves are one node, and so is a bare reference with its target."""
        followed: set[int] = set()
        while isinstance(schema, dict) and "$ref" in schema and _SAYS_SOMETHING.isdisjoint(schema):
            if id(schema) in self._nodes:
                self._nodes |= dict.fromkeys(followed, self._nodes[id(schema)])
                return self._nodes[id(schema)]
            if id(schema) in followed:
                raise SchemaProblem("a $ref leads only to itself")
            followed.add(id(schema))
            schema, is_condition = self._target(schema), False
        if schema is False:
            return NOTHING
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise SchemaProblem(f"{excerpt(json.dumps(schema), 40)} is not a schema")
        key: object = id(schema)
        if key not in self._nodes and not any(
            holds_schemas(name) or name in ("$ref", "dependencies") for name in schema
        ):
            key = json.dumps([item for item in schema.items() if item[0] in _SAYS_SOMETHING])
        if key not in self._nodes:
            self._nodes[key] = Subschema(is_condition=is_condition)
            self._pending.append((self._nodes[key], schema))
        if followed:
            self._nodes |= dict.fromkeys([*followed, id(schema)], self._nodes[key])
        return self._nodes[key]

    def _fill(self, node: Subschema, schema: dict[str, Any]) -> None:
        keywords = node.keywords
        for keyword, value in _modernized(schema).items():
            if keyword in ("$dynamicRef", "$recursiveRef"):
                raise SchemaProblem(f"{keyword} is not supported")
            if keyword not in _WELL_FORMED:
                continue
            if not _WELL_FORMED[keyword](value):
                raise SchemaProblem(f"{keyword} cannot be {excerpt(json.dumps(value), 40)}")
            is_condition = node.is_condition or keyword in CONDITIONS
            if keyword in _OF_ONE:
                value = self._node(value, is_condition)
            elif keyword in _OF_LIST:
                value = [self._node(item, is_condition) for item in value]
            elif keyword in _BY_NAME:
                spell = respelt if keyword == "patternProperties" else str
                value = {spell(name): self._node(it, is_condition) for name, it in value.items()}
            elif keyword in _COUNTS:
                value = int(value)
            elif keyword in ("type", "required"):
                value = list(dict.fromkeys(value))
            keywords[keyword] = respelt(value) if keyword == "pattern" else value
        parts = keywords.pop("allOf", [])
        if "$ref" in schema:
            parts.insert(0, self._node(self._target(schema), False))
        if "const" in schema:
            parts.append(Subschema({"enum": [schema["const"]]}))
        if "format" in keywords:
            parts += map(Subschema, restated(keywords.pop("format")))
        if parts:
            keywords["allOf"] = parts

    def _target(self, schema: dict[str, Any]) -> object:
        reference = str(schema["$ref"])
        address = _joined(self._bases.get(id(schema), _BASE), reference)
        document, fragment = urldefrag(address)
        if not fragment.startswith("/"):
            target = self._named.get(address.removesuffix("#"))
        else:
            target = self._named.get(document)
            for step in unquote(fragment).split("/")[1:]:
                if isinstance(target, list) and step.isdecimal() and len(step) < 9:
                    target = target[int(step)] if int(step) < len(target) else None
                else:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            raise SchemaProblem(f"$ref {excerpt(reference, 80)!r} does not exist in the schema")
        if id(target) not in self._bases:  # It is under a keyword of no draft, as in OpenAPI.
            self._index(target, document)
        return target


def _joined(base: str, reference: str) -> str:
    try:
        if len(reference) > 2048 or len(base) > 2048:
            raise ValueError
        # urljoin leaves a URN's fragment alone.
        address = base + reference if reference.startswith("#") else urljoin(base, reference)
        urldefrag(address)
    except ValueError:
        raise SchemaProblem(f"{excerpt(reference, 80)!r} is not a usable address") from None
    return address


def _modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """With older drafts' forms rewritten. None has a meaning in 2020-12, so any may be."""
    schema = dict(schema)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("required"), bool):  # Draft 3 put it on the property.
        del schema["required"]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(old := schema.get("dependencies"), dict):
        lists = {name: each for name, each in old.items() if isinstance(each, list)}
        schema.setdefault("dependentRequired", lists)
        schema.setdefault("dependentSchemas", {key: old[key] for key in old if key not in lists})
    if schema.keys().isdisjoint((*IN_PLACE, "$ref", "contains")):  # Only this schema evaluates.
        if "unevaluatedProperties" in schema:
            schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
        if "unevaluatedItems" in schema:
            schema.setdefault("items", schema.pop("unevaluatedItems"))
    for keyword in ("allOf", "prefixItems"):
        if schema.get(keyword) == []:
            del schema[keyword]
    return schema
