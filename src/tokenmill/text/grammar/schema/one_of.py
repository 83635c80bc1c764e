"""Turns `oneOf` into `anyOf`, by making sure that no value fits two of its options."""

import itertools
import json
from collections.abc import Iterable

from tokenmill.text.grammar.schema.walk import Schema, dict_at, followed, list_at, required_of

_MAX_COMPARED_OPTIONS = 32  # Every pair of them is compared.


def separate_options(root: Schema, schema: Schema) -> bool:
    """Narrows the options of `schema["oneOf"]` until they are disjoint. False if it cannot."""
    options = [followed(root, option) for option in schema["oneOf"]]
    if _have_distinct_values(options) or _require_tag(root, schema, options):
        return True
    if len(options) > _MAX_COMPARED_OPTIONS:
        return False
    # For each option, keys that it must not have because another option requires them.
    forbidden: list[dict[str, bool]] = [{} for _ in options]
    for (index, option), (_, other) in itertools.permutations(enumerate(options), 2):
        types = _types(option) or _types(schema)
        other_types = _types(other) or _types(schema)
        if types and other_types and types.isdisjoint(other_types):
            continue
        if types != {"object"}:
            return False
        own = {*required_of(option), *required_of(schema)}
        keys = [key for key in required_of(other) if key not in own]
        if not keys:
            return False
        listed = dict_at(option, "properties")
        forbidden[index][min(keys, key=listed.__contains__)] = False
    schema["oneOf"] = [
        {"allOf": [option, {"properties": keys}]} if keys else option
        for option, keys in zip(schema["oneOf"], forbidden, strict=True)
    ]
    return True


def values_of(schema: Schema) -> list[object]:
    """All that the schema allows, if it lists that."""
    return [schema["const"]] if "const" in schema else list_at(schema, "enum")


def identity(value: object) -> object:
    """Equal for two values that JSON Schema takes for equal, such as 1 and 1.0."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number else json.dumps(value, sort_keys=True)


def _have_distinct_values(options: Iterable[Schema]) -> bool:
    seen: set[object] = set()
    for option in options:
        values = set(map(identity, values_of(option)))
        if not values or not seen.isdisjoint(values):
            return False
        seen |= values
    return True


def _require_tag(root: Schema, schema: Schema, options: list[Schema]) -> bool:
    """A discriminated union. Pydantic leaves its tag optional if the tag has a default."""
    if not all((_types(option) or _types(schema)) == {"object"} for option in options):
        return False
    for key in dict_at(options[0], "properties"):
        tags = (followed(root, dict_at(option, "properties").get(key)) for option in options)
        if _have_distinct_values(tags):
            for option in options:
                if key not in required_of(option):
                    option["required"] = [*required_of(option), key]
            return True
    return False


def _types(schema: Schema) -> set[str]:
    """Empty if the schema does not say."""
    named = list_at(schema, "type") or [schema.get("type")]
    return {"number" if name == "integer" else name for name in named if isinstance(name, str)}
