"""Strings and numbers, as schemas that llguidance turns into one lexeme each."""

import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tokenmill.text.grammar.schema import formats
from tokenmill.text.grammar.schema.nodes import BOUNDS
from tokenmill.text.grammar.schema.patterns import has_assertions, widened

Keywords = dict[str, Any]

_MAX_PROBE_CHARACTERS = 4000  # A probe compiles in this process, so it must be small.
_MAX_BOUND = 2**53  # llguidance reads bounds as floats.
_MAX_LENGTH = 2**31
_MAX_DIVISOR = 10_000  # The lexer has a state for each remainder.


@dataclass(frozen=True, slots=True)
class Scalar:
    schema: Keywords
    is_exact: bool  # If not, it allows more than it should.

    @property
    def is_any_string(self) -> bool:
        return self.schema == {"type": "string"}


def string_of(parts: list[Keywords]) -> Scalar | None:
    """What fits all of the parts. None if no string does."""
    least = max((part.get("minLength", 0) for part in parts), default=0)
    most = min((part.get("maxLength", _MAX_LENGTH) for part in parts), default=_MAX_LENGTH)
    if least > most:
        return None
    plain: Keywords = {"type": "string"}
    plain |= ({"minLength": least} if least else {}) | (
        {"maxLength": most} if most < _MAX_LENGTH else {}
    )
    patterns = [part["pattern"] for part in parts if "pattern" in part]
    names = [part["format"] for part in parts if "format" in part]
    conditions = [{"format": name} for name in names if name in formats.OF_LLGUIDANCE]
    is_exact = len(conditions) == len(names) and not any(map(has_assertions, patterns))
    for pattern in patterns:
        conditions += ({"pattern": it} for it in ([pattern] if is_exact else widened(pattern)))
    if not conditions:
        return Scalar(plain, is_exact)
    fewer = [plain | {"allOf": conditions[:1]}, {"type": "string", "allOf": conditions[:1]}, plain]
    return _first_that_compiles([plain | {"allOf": conditions}, *fewer], is_exact)


def number_of(parts: list[Keywords], is_integer: bool) -> Scalar | None:
    plain: Keywords = {"type": "integer" if is_integer else "number"}
    bounds: Keywords = {}
    for keyword in BOUNDS:
        if given := [part[keyword] for part in parts if keyword in part]:
            bounds[keyword] = (min if keyword.endswith("aximum") else max)(given)
    divisors = {part["multipleOf"] for part in parts if "multipleOf" in part}
    held = {keyword: bound for keyword, bound in bounds.items() if abs(bound) <= _MAX_BOUND}
    is_exact = held == bounds
    # A bound that is too large still holds as far as it can be read.
    for keyword, sign in (("minimum", 1), ("maximum", -1)):
        if any(key[-6:] == keyword[-6:] and bounds[key] * sign > _MAX_BOUND for key in bounds):
            held[keyword] = _MAX_BOUND * sign
    small = sorted(filter(_is_small_divisor, divisors))[-1:]
    whole = plain | held | ({"multipleOf": small[0]} if small else {})
    if whole == plain:
        return Scalar(plain, is_exact and not divisors)
    is_exact = is_exact and len(small) == len(divisors)
    return _first_that_compiles([whole, plain | held, plain], is_exact)


def _is_small_divisor(divisor: float) -> bool:
    exponent = min(int(Decimal(str(divisor)).as_tuple().exponent), 0)
    return exponent >= -6 and divisor * 10**-exponent <= _MAX_DIVISOR


def _first_that_compiles(schemas: list[Keywords], is_exact: bool) -> Scalar | None:
    """Each schema is wider than the one before."""
    from llguidance import LLMatcher  # Late, to keep the launch short.

    for schema in schemas:
        text = json.dumps({"grammars": [{"json_schema": schema}]})
        error = LLMatcher.validate_grammar(text) if len(text) <= _MAX_PROBE_CHARACTERS else ""
        if not error:
            return Scalar(schema, is_exact)
        if error.startswith("Unsatisfiable"):
            break
        is_exact = False
    return None
