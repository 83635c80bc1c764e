"""Closes each object that lists its properties, so that a model cannot invent keys.

One object may be described in several parts, as by `allOf`. Closing each part would forbid the keys
of the others, so the parts stay open and the whole is closed over all of their keys.
"""

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from tokenmill.text.grammar.schema.walk import (
    BY_NAME,
    COMBINATORS,
    OF_CHILDREN,
    Schema,
    dict_at,
    list_at,
    required_of,
    resolve,
)
from tokenmill.utils.cancellation import check_cancelled

_SHAPE_KEYWORDS = frozenset({"properties", "patternProperties", "required", *OF_CHILDREN})
_MAX_VISITS = 200_000  # Copies of referenced parts can multiply. llguidance stops at 50,000.


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


class _CannotClose(Exception):
    pass


def close_objects(root: Schema) -> Schema:
    """A closed copy. A schema whose parts cannot all be found comes back as it is."""
    try:
        closed: Schema = _Closer(root).copy(root, None, ())
    except (_CannotClose, RecursionError):
        return root
    return closed


class _Closer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._num_visits = 0

    def copy(self, schema: Any, shared: Container[str] | None, inlined: tuple[str, ...]) -> Any:
        """`shared` is None for a whole. For a part, it has the children that others describe too.

        `inlined` holds the references whose targets are being copied.
        """
        if isinstance(schema, list):
            return [self.copy(item, shared, inlined) for item in schema]
        if not isinstance(schema, dict):
            return schema
        self._visit(schema)
        parts = []
        if shared is None and _num_parts(schema) > 1:
            parts = list(self._parts(schema, ()))
            counts = Counter(name for part in parts for name in _children(part))
            shared = {name for name, count in counts.items() if count > 1}

        def child(name: str, value: object) -> Any:
            is_shared = shared is not None and name in shared
            return self.copy(value, _Everything() if is_shared else None, inlined)

        result = dict(schema)
        for keyword, value in schema.items():
            if keyword in COMBINATORS:
                result[keyword] = self.copy(value, shared, inlined)
            elif keyword in OF_CHILDREN:
                result[keyword] = child(keyword, value)
            elif keyword in BY_NAME and isinstance(value, dict):
                result[keyword] = {name: child(name, item) for name, item in value.items()}
        if shared is None:
            _close_whole(result)
        elif "$ref" in schema and schema["$ref"] not in inlined:
            # The target itself is closed for its other users, so this part gets an open copy.
            reference = result.pop("$ref")
            target = self.copy(self._target(reference), shared, (*inlined, reference))
            result = {"allOf": [target, *result.pop("allOf", ())]} | result
        if parts:
            _close_parts(result, parts)
        return result

    def _parts(self, schema: object, references: tuple[str, ...]) -> Iterator[Schema]:
        if not isinstance(schema, dict):
            return
        self._visit(schema)
        if "$ref" in schema and schema["$ref"] not in references:
            yield from self._parts(self._target(schema["$ref"]), (*references, schema["$ref"]))
        for keyword in COMBINATORS:
            for part in list_at(schema, keyword):
                yield from self._parts(part, references)
        yield schema

    def _target(self, reference: object) -> object:
        target = resolve(self._root, reference)
        if not isinstance(target, dict | bool):
            raise _CannotClose
        return target

    def _visit(self, schema: Schema) -> None:
        check_cancelled()
        self._num_visits += (
            1 + len(dict_at(schema, "properties")) + len(list_at(schema, "required"))
        )
        if self._num_visits > _MAX_VISITS or not isinstance(schema.get("allOf", []), list):
            raise _CannotClose


def _num_parts(schema: Schema) -> int:
    has_shape = not _SHAPE_KEYWORDS.isdisjoint(schema)
    others = sum(keyword in schema for keyword in ("anyOf", "oneOf", "$ref"))
    return has_shape + others + len(list_at(schema, "allOf"))


def _children(schema: Schema) -> list[str]:
    return [*dict_at(schema, "properties"), *(key for key in OF_CHILDREN if key in schema)]


def _needs_more_keys(schema: Schema, num_listed: int) -> bool:
    least = schema.get("minProperties")
    return isinstance(least, int) and least > num_listed


def _close_whole(schema: Schema) -> None:
    if "additionalProperties" in schema:
        return
    listed = dict_at(schema, "properties")
    unlisted = [name for name in required_of(schema) if name not in listed]
    if dict_at(schema, "patternProperties") or isinstance(schema.get("properties"), dict):
        if unlisted:
            schema["properties"] = listed = listed | dict.fromkeys(unlisted, True)
        if "patternProperties" in schema or not _needs_more_keys(schema, len(listed)):
            schema["additionalProperties"] = False


def _close_parts(schema: Schema, parts: list[Schema]) -> None:
    names = {
        name: True for part in parts for name in (*dict_at(part, "properties"), *required_of(part))
    }
    is_open = any(
        part.get("additionalProperties", False) is not False
        or "patternProperties" in part
        or _needs_more_keys(part, len(names))
        for part in parts
    )
    if not is_open and any("properties" in part for part in parts):
        closure = {"properties": names, "additionalProperties": False}
        # It goes last, because llguidance orders the keys as it first meets them.
        schema["allOf"] = [*schema.pop("allOf", ()), closure]
