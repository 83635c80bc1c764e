"""Strings, as schemas that llguidance turns into one lexeme each."""

import json
from dataclasses import dataclass
from typing import Any

from tokenmill.text.grammar.schema import formats
from tokenmill.text.grammar.schema.patterns import has_assertions, widened

Keywords = dict[str, Any]

_MAX_PROBE_CHARACTERS = 4000  # A probe compiles in this process, so it must be small.
_MAX_LENGTH = 2**31


@dataclass(frozen=True, slots=True)
class String:
    schema: Keywords
    is_exact: bool  # If not, it allows more than it should.

    @property
    def is_plain(self) -> bool:
        """Whether it is any string."""
        return self.schema == {"type": "string"}


def string_of(parts: list[Keywords]) -> String | None:
    """What fits all of the parts. None if no string does."""
    least = max((part.get("minLength", 0) for part in parts), default=0)
    most = min((part.get("maxLength", _MAX_LENGTH) for part in parts), default=_MAX_LENGTH)
    if least > most:
        return None
    plain: Keywords = {"type": "string"} | ({"minLength": least} if least else {})
    plain |= {"maxLength": most} if most < _MAX_LENGTH else {}
    patterns = [part["pattern"] for part in parts if "pattern" in part]
    names = [part["format"] for part in parts if "format" in part]
    conditions = [{"format": name} for name in names if name in formats.OF_LLGUIDANCE]
    is_exact = len(conditions) == len(names) and not any(map(has_assertions, patterns))
    for pattern in patterns:
        conditions += ({"pattern": it} for it in ([pattern] if is_exact else widened(pattern)))
    if not conditions:
        return String(plain, is_exact)
    from llguidance import LLMatcher  # Late, to keep the launch short.

    first = {"allOf": conditions[:1]}
    for schema in (plain | {"allOf": conditions}, plain | first, {"type": "string"} | first, plain):
        text = json.dumps({"grammars": [{"json_schema": schema}]})
        error = LLMatcher.validate_grammar(text) if len(text) <= _MAX_PROBE_CHARACTERS else ""
        if not error:
            return String(schema, is_exact)
        if error.startswith("Unsatisfiable"):
            break
        is_exact = False  # Each schema is wider than the one before.
    return None
