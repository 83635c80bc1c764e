"""Private copies of the JSON data that callers give, within limits.

Parsing, copying and serializing JSON hold the GIL, and so stall every stream. The limits keep each
such call to some tens of milliseconds.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.exceptions import VLLMValidationError
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.unicode import excerpt, require_unicode

MAX_JSON_VALUES = 250_000  # In one message, one schema, the tools, or a template's variables.
MAX_JSON_CHARACTERS = 1 << 20  # Of a constraint, and of JSON that is given as text.
MAX_SCHEMA_DEPTH = 100  # Of the schema's own text. llguidance's JSON reader stops at 128.
_MAX_DATA_DEPTH = 256  # Python's own recursion ends at about 1,000.


def measure(
    data: object,
    parameter: str,
    *,
    max_depth: int = _MAX_DATA_DEPTH,
    max_characters: int | None = None,
) -> int:
    """Counts the values in `data`. It stops at a limit, so data that holds itself ends too."""
    num_values, num_characters, level = 1, 0, [data]
    for _ in range(max_depth + 1):
        check_cancelled()
        containers = [item for item in level if isinstance(item, (dict, list, tuple))]
        num_values += sum(map(len, containers))
        if num_values > MAX_JSON_VALUES:
            raise invalid(parameter, f"has more than the limit of {MAX_JSON_VALUES:,} JSON values")
        if max_characters is not None:
            keys = [key for item in containers if isinstance(item, dict) for key in item]
            num_characters += sum(len(item) for item in level + keys if isinstance(item, str))
            if num_characters > max_characters:
                raise _too_long(parameter, max_characters)
        if not containers:
            return num_values
        level = []
        for item in containers:
            level += item.values() if isinstance(item, dict) else item
    raise _too_deep(parameter, max_depth)


def plain_data(value: object, parameter: str) -> Any:
    """A copy made of JSON's types alone, so that a template can reach no object's methods."""
    try:
        return msgspec.to_builtins(value, enc_hook=_unwrap)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(parameter, f"must be plain JSON data: {excerpt(error)}") from error


def require_short(text: str, parameter: str) -> None:
    if len(text) > MAX_JSON_CHARACTERS:
        raise _too_long(parameter, MAX_JSON_CHARACTERS)


def load_json(value: object, parameter: str) -> Any:
    """A copy of a schema or of tools, which were given as text or as data."""
    if isinstance(value, str):
        require_short(value, parameter)
    try:
        data = json.loads(value) if isinstance(value, str) else value
        measure(data, parameter, max_depth=MAX_SCHEMA_DEPTH)
        text = json.dumps(data, ensure_ascii=False, allow_nan=False)
    except VLLMValidationError:
        raise
    except RecursionError:
        raise _too_deep(parameter, MAX_SCHEMA_DEPTH) from None
    except (TypeError, ValueError) as error:
        raise invalid(parameter, f"is not valid JSON: {excerpt(error)}") from error
    require_unicode(text, parameter)
    return json.loads(text)


def _unwrap(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "model_dump"):  # A message that the OpenAI client returned.
        return value.model_dump(exclude_none=True)
    raise TypeError(f"found a {type(value).__name__}")


def _too_long(parameter: str, max_characters: int) -> VLLMValidationError:
    return invalid(parameter, f"is longer than the limit of {max_characters:,} characters")


def _too_deep(parameter: str, max_depth: int) -> VLLMValidationError:
    return invalid(parameter, f"is nested deeper than the limit of {max_depth} levels")


def invalid(parameter: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{parameter} {problem}.", parameter=parameter)
