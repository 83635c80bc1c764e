"""Restates the keywords that llguidance lacks in ones that it has.

Every rewrite keeps or narrows what the schema allows, so an output is still valid. A keyword with
no such rewrite stays, and llguidance refuses it by name; in a tool's schema it is dropped instead.
"""

import itertools
import json
import re
from collections.abc import Callable

from tokenmill.text.grammar.schema import probes
from tokenmill.text.grammar.schema.one_of import identity, separate_options, values_of
from tokenmill.text.grammar.schema.patterns import is_balanced, without_look_around
from tokenmill.text.grammar.schema.walk import (
    Schema,
    also_require,
    dict_at,
    followed,
    is_pointer,
    list_at,
    required_of,
    resolve,
    subschemas,
)

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_ENFORCED_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "uuid", "uri"),
)
_NARROWER_FORMATS = {"url": "uri", "iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_KEY_PATTERNS = {
    "uuid": _UUID % "[1-8]",
    "date": "^[1-9][0-9]{3}-(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])$",
}
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)"  # How it begins. It allows all that the format does.
# llguidance refuses the first three, and the others wherever they stand beside a recursive `$ref`.
_ANNOTATIONS = (
    "deprecated",
    "contentSchema",
    "$vocabulary",
    "discriminator",
    "nullable",
    "example",
)
_DESCRIPTIONS = ("type", "title", "description")
_NO_REWRITE = (
    *("if", "then", "else", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
_MAX_LISTED_ARRAYS = 4096  # In one schema, for arrays of unique items.
_MAX_LISTED_ARRAYS_EACH = 512


class KeywordRewriter:
    """Rewrites one schema in place."""

    def __init__(self, root: Schema, may_loosen: bool) -> None:
        self._root = root
        self._may_loosen = may_loosen
        self._num_arrays_left = _MAX_LISTED_ARRAYS
        self.warnings: set[str] = set()  # What the caller would not expect of the result.

    def rewrite(self) -> None:
        # Each gives False if its keyword cannot be enforced. Some write keywords for later ones.
        rules: dict[str, Callable[[Schema], bool]] = {
            **dict.fromkeys(_NO_REWRITE, lambda _: False),
            "type": lambda schema: all(
                name in _TYPES for name in list_at(schema, "type") or [schema["type"]]
            ),
            "$ref": self._reference,
            "not": _negation,
            "format": _format,
            "pattern": _pattern,
            "uniqueItems": self._unique_items,
            "oneOf": self._one_of,
            "unevaluatedProperties": _unevaluated_properties,
            "propertyNames": self._property_names,
            "patternProperties": _pattern_properties,
            "minProperties": self._min_properties,
            "maxProperties": self._max_properties,
        }
        for schema in subschemas(self._root):
            for keyword in _ANNOTATIONS:
                schema.pop(keyword, None)
            if isinstance(schema.get("required"), bool):  # Draft 3 put it on the property.
                del schema["required"]
            for keyword, rule in rules.items():
                if keyword in schema and not rule(schema) and self._may_loosen:
                    self._loosen(schema, keyword)

    def _loosen(self, schema: Schema, keyword: str) -> None:
        self.warnings.add(f"{keyword} is not enforced")
        if keyword == "oneOf":
            _one_of_to_any_of(schema)
            return
        del schema[keyword]
        if keyword == "patternProperties":
            schema["additionalProperties"] = True

    def _reference(self, schema: Schema) -> bool:
        """References by name are left to llguidance, unless there is no name to refer to."""
        if is_pointer(schema["$ref"]):
            return resolve(self._root, schema["$ref"]) is not None
        return "$id" in self._root or str(schema["$ref"]).startswith("#")

    def _one_of(self, schema: Schema) -> bool:
        if not list_at(schema, "oneOf") or not separate_options(self._root, schema):
            return False
        _one_of_to_any_of(schema)
        return True

    def _unique_items(self, schema: Schema) -> bool:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not isinstance(least, int) or not isinstance(most, int | None):
            return False
        if schema["uniqueItems"] and (most is None or most > 1):
            if arrays := self._unique_arrays(schema, least, most):
                nullable = [None] if "null" in list_at(schema, "type") else []
                also_require(schema, {"enum": arrays + nullable})
            elif self._may_loosen or least > 1:
                return False  # A tool that could be given only one item would be of little use.
            else:
                schema["maxItems"] = 1
                self.warnings.add("uniqueItems is enforced by allowing one item at most")
        del schema["uniqueItems"]
        return True

    def _unique_arrays(self, schema: Schema, least: int, most: int | None) -> list[object]:
        """Every array of distinct listed values: in any order, or else in the order listed."""
        values = values_of(followed(self._root, schema.get("items")))[:_MAX_LISTED_ARRAYS_EACH]
        values = list({identity(value): value for value in values}.values())
        lengths = range(max(least, 0), min(len(values), len(values) if most is None else most) + 1)
        room = min(self._num_arrays_left, _MAX_LISTED_ARRAYS_EACH)
        for choose in (itertools.permutations, itertools.combinations) if values else ():
            every = (list(array) for length in lengths for array in choose(values, length))
            arrays: list[object] = list(itertools.islice(every, room + 1))
            if len(arrays) <= room:
                self._num_arrays_left -= len(arrays)
                return arrays
        self._num_arrays_left -= room if values else 0
        return []

    def _property_names(self, schema: Schema) -> bool:
        if schema["propertyNames"] is False:
            return False
        names = followed(self._root, schema["propertyNames"])
        rule = {key: value for key, value in names.items() if key not in _DESCRIPTIONS}
        if rule:
            if dict_at(schema, "properties") or "patternProperties" in schema:
                return False
            value = schema.get("additionalProperties", True)
            if rule.keys() in ({"enum"}, {"const"}):
                keys = [key for key in values_of(rule) if isinstance(key, str)]
                schema["properties"] = dict.fromkeys(keys, value)
            elif pattern := _key_pattern(rule):
                schema["patternProperties"] = {pattern: value}
            else:
                return False
            schema["additionalProperties"] = False
        del schema["propertyNames"]
        return True

    def _min_properties(self, schema: Schema) -> bool:
        """llguidance counts optional properties only up to one, and in a closed object."""
        least = schema["minProperties"]
        if not isinstance(least, int):
            return False
        is_closed = schema.get("additionalProperties", False) is False
        num_missing = least - len(required_of(schema))
        return not _optional(schema) or num_missing <= (1 if is_closed else 0)

    def _max_properties(self, schema: Schema) -> bool:
        most, optional = schema["maxProperties"], _optional(schema)
        if not isinstance(most, int):
            return False
        if not optional:
            return True
        if schema.get("additionalProperties", False) is not False or "patternProperties" in schema:
            return False
        num_spare = most - len(required_of(schema))
        if num_spare >= len(optional):
            del schema["maxProperties"]
            schema["additionalProperties"] = False
        return num_spare == 1 or num_spare >= len(optional)


def _optional(schema: Schema) -> set[str]:
    return dict_at(schema, "properties").keys() - required_of(schema)


def _one_of_to_any_of(schema: Schema) -> None:
    if "anyOf" in schema:
        also_require(schema, {"anyOf": schema.pop("oneOf")})
        return
    renamed = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
    schema.clear()
    schema.update(renamed)  # The order of keywords decides the order of an object's keys.


def _negation(schema: Schema) -> bool:
    """zod writes `undefined` and `never` as the negation of anything."""
    if schema["not"] is not True and schema["not"] != {}:
        return False
    del schema["not"]
    also_require(schema, False)
    return True


def _format(schema: Schema) -> bool:
    """JSON Schema makes every format an annotation, so an unknown one may be ignored."""
    name = str(schema.pop("format"))
    name = _NARROWER_FORMATS.get(name, name)
    if name in _ENFORCED_FORMATS:
        schema["format"] = name
    elif re.fullmatch("uuid[1-8]", name):
        also_require(schema, {"pattern": _UUID % name[-1]})
    return True


def _pattern(schema: Schema) -> bool:
    pattern = schema["pattern"]
    if not isinstance(pattern, str):
        return False
    if schema.get("format") == "duration" and pattern.startswith(_ZOD_DURATION):
        del schema["pattern"]
        return True
    if len(pattern) > probes.MAX_PATTERN_CHARACTERS:
        return not re.search(r"\(\?<?[=!]", pattern)
    if not is_balanced(pattern):
        return True  # It is a mistake, which llguidance reports even in a tool.
    first, *conditions = without_look_around(pattern)
    if not probes.can_match_all([first, *conditions]):
        return False
    schema["pattern"] = first
    if conditions:
        also_require(schema, *({"pattern": condition} for condition in conditions))
    return True


def _key_pattern(rule: Schema) -> str | None:
    """One pattern for all that `propertyNames` demands."""
    if rule.keys() <= {"minLength", "maxLength"}:
        return f"^(?s:.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}})$"
    if rule.keys() <= {"pattern", "format"}:
        name = re.sub("^uuid[1-8]$", "uuid", str(rule.get("format")))
        pattern = rule.get("pattern") or _KEY_PATTERNS.get(name, "^(?s:.*)$")
        return pattern if isinstance(pattern, str) else None
    return None


def _unevaluated_properties(schema: Schema) -> bool:
    """In a schema of one part it means the same as `additionalProperties`."""
    if any(keyword in schema for keyword in ("allOf", "anyOf", "oneOf", "$ref")):
        return False
    schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    return True


def _pattern_properties(schema: Schema) -> bool:
    """llguidance would let a key begin under a pattern that only listed keys match, and fail."""
    patterns, listed = list(dict_at(schema, "patternProperties")), dict_at(schema, "properties")
    if len(json.dumps(patterns)) > probes.MAX_PATTERN_CHARACTERS:
        return True
    if not probes.are_disjoint(patterns):
        return False
    names = list(dict.fromkeys([*listed, *required_of(schema)]))
    live = [pattern for pattern in patterns if probes.matches_other_than(pattern, names)]
    if len(live) < len(patterns):
        also_require(
            schema,
            {
                "properties": dict.fromkeys(names, True),
                "patternProperties": dict.fromkeys(live, True),
                "additionalProperties": False,
            },
        )
    return True
