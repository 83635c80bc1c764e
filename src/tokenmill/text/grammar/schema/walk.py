"""Finds the parts of a schema. Nothing here assumes that the schema is well formed."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tokenmill.utils.cancellation import check_cancelled

Schema = dict[str, Any]

COMBINATORS = ("allOf", "anyOf", "oneOf")  # Their schemas describe the same value as their parent.
# The other keywords that hold a schema or a list of them, and those that hold schemas by name.
OF_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties")
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def list_at(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def dict_at(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def required_of(schema: Schema) -> list[str]:
    return [name for name in list_at(schema, "required") if isinstance(name, str)]


def subschemas(root: Schema) -> Iterator[Schema]:
    """Each schema once, and before its parts, so the caller may still change what they are."""
    pending: list[object] = [root]
    seen: dict[int, Schema] = {}  # It holds the schemas too, so that no id is used again.
    while pending:
        check_cancelled()
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen[id(schema)] = schema
            yield schema
            for keyword, value in schema.items():
                if keyword in COMBINATORS or keyword in OF_CHILDREN:
                    pending.append(value)
                elif keyword in BY_NAME and isinstance(value, dict):
                    pending += value.values()
                elif keyword == "$ref":
                    pending.append(resolve(root, value))


def is_pointer(reference: object) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def resolve(root: Schema, reference: Any) -> object:
    """What a reference such as "#/$defs/Pet" points to, or None."""
    if not is_pointer(reference):
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and len(step) < 9:
            target = target[int(step)] if int(step) < len(target) else None
        else:
            return None
    return target


def followed(root: Schema, schema: object) -> Schema:
    """The schema that `schema` refers to, or itself. Whatever fits `schema` fits the result."""
    if not isinstance(schema, dict):
        return {}
    target = resolve(root, schema.get("$ref"))
    return target if isinstance(target, dict) else schema


def also_require(schema: Schema, *others: object) -> None:
    schema["allOf"] = [*list_at(schema, "allOf"), *others]
