"""Reads the request types of the official SDKs, which are nested TypedDicts."""

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

fields_of = functools.cache(get_type_hints)


def records(*hints):
    """The TypedDicts that these annotations allow, through unions and lists."""
    return [
        record
        for hint in hints
        for record in ([hint] if is_typeddict(hint) else records(*get_args(hint)))
    ]


def inside(parents, field):
    """The TypedDicts that this field may hold, in any of the parents."""
    return records(*(fields_of(parent).get(field) for parent in parents))


def by_type(kinds):
    return [(name, kind) for kind in kinds for name in _literals(fields_of(kind)["type"])]


def _literals(hint):
    return (
        [hint] if isinstance(hint, str) else [n for arg in get_args(hint) for n in _literals(arg)]
    )


def examples(kinds):
    """The name and the smallest value of each type."""
    return [(name, example(kind) | {"type": name}) for name, kind in by_type(dict.fromkeys(kinds))]


def having_type(kinds, names):
    return [kind for name, kind in by_type(kinds) if name in names]


def unread(kinds, struct):
    """The fields of these TypedDicts that the server's struct does not have."""
    return {name for kind in kinds for name in fields_of(kind)} - {
        "type",
        *struct.__struct_fields__,
    }


def example(hint):
    """The smallest value of a type: required fields only, and one entry in each list."""
    origin, args = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        marked = get_type_hints(hint, include_extras=True)
        required = [name for name, kind in marked.items() if get_origin(kind) is Required]
        return {name: example(fields_of(hint)[name]) for name in required}
    if origin is Literal:
        return args[0]
    if origin in (Union, types.UnionType):
        return example(args[0])
    if origin and issubclass(origin, Mapping):
        return {}
    if origin:
        assert issubclass(origin, Iterable) or "Sequence" in origin.__name__, hint
        return [example(args[0])]
    return {str: "x", int: 1, float: 1.0, bool: False, object: {}}[hint]


def words(**lists):
    """From each word to the name of the list that holds it."""
    return {word: name for name, text in lists.items() for word in text.split()}
