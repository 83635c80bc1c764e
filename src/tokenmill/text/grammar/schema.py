"""JSON schemas from callers, checked and given llguidance's options."""

import json
from dataclasses import dataclass
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.utils.unicode import excerpt, require_unicode

MAX_JSON_DEPTH = 100  # Of the schema's own text. llguidance's JSON reader stops at 128.
MAX_JSON_CHARACTERS = 1 << 20  # Of JSON given as text, which is parsed with the GIL held.

# Between two tokens of JSON: enough to pretty-print, and too little to loop in.
_WHITESPACE = r" |\n[ \t]{0,40}"

# The keywords that hold a schema or a list of schemas, and those that hold schemas by name.
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True, slots=True)
class JsonStyle:
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


def load_json(value: object, parameter: str) -> Any:
    """A private copy of JSON that was given as text or as data."""
    if isinstance(value, str) and len(value) > MAX_JSON_CHARACTERS:
        raise VLLMValidationError(
            f"{parameter} is longer than the limit of {MAX_JSON_CHARACTERS:,} characters.",
            parameter=parameter,
        )
    try:
        data = json.loads(value) if isinstance(value, str) else value
        if _depth(data) > MAX_JSON_DEPTH:
            raise RecursionError
        text = json.dumps(data, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        problem = f"is nested deeper than the limit of {MAX_JSON_DEPTH} levels"
    except (TypeError, ValueError) as error:
        problem = f"is not valid JSON: {excerpt(error)}"
    else:
        require_unicode(text, parameter)
        return json.loads(text)
    raise VLLMValidationError(f"{parameter} {problem}.", parameter=parameter)


def prepare_schema(value: object, style: JsonStyle, parameter: str) -> dict[str, Any]:
    schema = load_json(value, parameter)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise VLLMValidationError(f"{parameter} must be a JSON schema object.", parameter=parameter)
    if style.disable_additional_properties:
        _close_objects(schema)
    # This replaces the schema's own options, with which llguidance would skip keywords.
    schema["x-guidance"] = _whitespace_options(style)
    return schema


def _whitespace_options(style: JsonStyle) -> dict[str, Any]:
    if style.disable_any_whitespace or style.whitespace_pattern == "":
        return {"whitespace_flexible": False}
    if style.whitespace_pattern is None:
        return {"whitespace_pattern": _WHITESPACE}
    require_unicode(style.whitespace_pattern, "whitespace_pattern")
    return {"whitespace_pattern": style.whitespace_pattern}


def _depth(data: object) -> int:
    """Counts no further than just past the limit, so data that holds itself ends too."""
    level = [data]
    for depth in range(MAX_JSON_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return depth
        level = [
            child
            for item in containers.values()
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return MAX_JSON_DEPTH + 1


def _close_objects(schema: object) -> None:
    """An object that lists its properties gets no others, unless it says so itself."""
    if isinstance(schema, list):
        for item in schema:
            _close_objects(item)
    elif isinstance(schema, dict):
        if "properties" in schema or "patternProperties" in schema:
            schema.setdefault("additionalProperties", False)
        for keyword in _SUBSCHEMAS:
            _close_objects(schema.get(keyword))
        for keyword in _NAMED_SUBSCHEMAS:
            if isinstance(schema.get(keyword), dict):
                _close_objects(list(schema[keyword].values()))
