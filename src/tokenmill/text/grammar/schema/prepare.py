"""A caller's JSON schema, checked, rewritten and given llguidance's options."""

import functools
import itertools
import logging
from dataclasses import dataclass
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.grammar.schema.closing import close_objects
from tokenmill.text.grammar.schema.keywords import KeywordRewriter
from tokenmill.text.grammar.schema.walk import Schema, dict_at, required_of, subschemas
from tokenmill.text.json_data import MAX_JSON_CHARACTERS, load_json, measure
from tokenmill.utils.unicode import excerpt, require_unicode

logger = logging.getLogger(__name__)

MAX_PROPERTIES = 5000  # Of one object. llguidance takes a stack frame for each.
MAX_OPTIONAL_IN_A_ROW = 480  # Each takes four of the 2,000 parser items of one position.
# Between two tokens of JSON: enough to pretty-print, and too little to loop in.
_WHITESPACE = r" |\n[ \t]{0,40}"


@dataclass(frozen=True, slots=True)
class JsonStyle:
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


def prepare_schema(value: object, style: JsonStyle, parameter: str) -> Schema:
    schema = close_objects(_rewritten(value, parameter, None))
    _require_small(schema, parameter)
    # This replaces the schema's own options, with which llguidance would skip keywords.
    return schema | {"x-guidance": _whitespace_options(style)}


def loosen_schema(value: object, tool_name: str) -> Schema:
    """A tool's schema without what cannot be enforced. One odd tool must not fail a request."""
    return _rewritten(value, "tools", tool_name)


def _rewritten(value: object, parameter: str, tool_name: str | None) -> Schema:
    schema = load_json(value, parameter)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise VLLMValidationError(f"{parameter} must be a JSON schema object.", parameter=parameter)
    _require_small(schema, parameter)
    for part in subschemas(schema):
        _require_few_properties(part, parameter)
    rewriter = KeywordRewriter(schema, may_loosen=tool_name is not None)
    rewriter.rewrite()
    _require_small(schema, parameter)
    if rewriter.warnings:
        where = "a schema" if tool_name is None else f"the tool {excerpt(tool_name, 64)!r}"
        _warn_once(f"In {where}, {'; '.join(sorted(rewriter.warnings))}.")
    return schema


def _require_few_properties(schema: Schema, parameter: str) -> None:
    names, required = dict_at(schema, "properties"), set(required_of(schema))
    runs = itertools.groupby(names, required.__contains__)
    longest = max((len(list(run)) for is_required, run in runs if not is_required), default=0)
    if len(names) > MAX_PROPERTIES:
        problem = f"{len(names):,} properties; the limit is {MAX_PROPERTIES:,}"
    elif longest > MAX_OPTIONAL_IN_A_ROW:
        problem = f"{longest:,} optional properties in a row; the limit is {MAX_OPTIONAL_IN_A_ROW}"
    else:
        return
    raise VLLMValidationError(f"{parameter} has an object with {problem}.", parameter=parameter)


def _require_small(schema: Schema, parameter: str) -> None:
    """Each rewrite may repeat parts of a schema, so its size is checked after each."""
    measure(schema, parameter, max_characters=MAX_JSON_CHARACTERS)


@functools.lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    """An agent sends the same tools with every turn."""
    logger.warning("%s", message)


def _whitespace_options(style: JsonStyle) -> dict[str, Any]:
    if style.disable_any_whitespace or style.whitespace_pattern == "":
        return {"whitespace_flexible": False}
    if style.whitespace_pattern is None:
        return {"whitespace_pattern": _WHITESPACE}
    require_unicode(style.whitespace_pattern, "whitespace_pattern")
    return {"whitespace_pattern": style.whitespace_pattern}
