"""The three ways in which a request can ask for structured output."""

from typing import Any, NamedTuple

import msgspec

from tokenmill.exceptions import VLLMValidationError
from tokenmill.server.apis.openai.requests import GenerationRequest, ResponseFormat

_GUIDED_KINDS = ("json", "regex", "choice", "grammar")
_KINDS = (*_GUIDED_KINDS, "json_object", "structural_tag")


class Constraint(NamedTuple):
    options: dict[str, Any]  # For StructuredOutputsParams; empty if the output is free.
    wire_names: dict[str, str]  # So that a bad schema is blamed on the field that held it.


def constraint_of(wire: GenerationRequest) -> Constraint:
    asked = {"response_format": _from_format(wire.response_format)}
    for kind in _GUIDED_KINDS:
        asked[f"guided_{kind}"] = _given({kind: getattr(wire, f"guided_{kind}")})
    style = _given({"whitespace_pattern": wire.guided_whitespace_pattern})
    if wire.structured_outputs is not None:
        given = _given(msgspec.structs.asdict(wire.structured_outputs))
        asked["structured_outputs"] = {kind: given.pop(kind) for kind in _KINDS if kind in given}
        style |= given

    fields = [field for field, options in asked.items() if options]
    if len(fields) > 1:
        message = f"{' and '.join(fields)} each constrain the output; give only one."
        raise VLLMValidationError(message, parameter=fields[-1])
    if not fields and wire.structured_outputs is not None:  # A misspelt key must not pass.
        message = f"structured_outputs needs one of {', '.join(_KINDS)}."
        raise VLLMValidationError(message, parameter="structured_outputs")
    if not fields:
        return Constraint({}, {})
    (field,) = fields
    return Constraint(asked[field] | style, dict.fromkeys(("structured_outputs", *_KINDS), field))


def _from_format(response_format: ResponseFormat | None) -> dict[str, Any]:
    if response_format is None or response_format.type == "text":
        return {}
    if response_format.type == "json_object":
        return {"json_object": True}
    if response_format.type == "structural_tag":
        tag = _given(msgspec.to_builtins(response_format))
        return {"structural_tag": msgspec.json.encode(tag).decode()}
    if response_format.json_schema is None:
        message = "A response_format of type json_schema needs json_schema.schema."
        raise VLLMValidationError(message, parameter="response_format")
    return {"json": response_format.json_schema.schema}


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None and value is not False}
