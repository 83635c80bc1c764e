"""Numbers within bounds, as one lexeme each.

llguidance's own ranges are wrong at fractional bounds: it forbids 0.9 under a maximum of 0.95, and
allows 0 in (0, 0.5]. So the ranges are written here, as regular expressions.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_MAX_DIGITS = 20  # Of a bound, on either side of its point. A longer one is left to the validator.
_SCALE = 10**_MAX_DIGITS
_MAX_PLACES = 6  # Of a divisor.
_MAX_REMAINDERS = 10_000  # The lexer has a state for each.
_MAX_FLOAT_BOUND = 2**53  # llguidance reads bounds as floats.
_POWERS_OF_TEN = [Fraction(1, 10**places) for places in range(_MAX_PLACES + 1)]
_INTEGER, _FRACTION = "-?(?:0|[1-9][0-9]*)", r"(?:\.[0-9]+)?"


@dataclass(frozen=True, slots=True)
class Number:
    least: Fraction | None
    most: Fraction | None
    excluded: list[Fraction]  # The bounds that are exclusive.
    step: Fraction | None  # It is a multiple of this.
    is_exact: bool  # If not, it allows more than it should.

    @property
    def is_plain(self) -> bool:
        """Whether it is any number, or any integer."""
        return self.least is None and self.most is None and self.step in (None, 1)

    def as_schema(self) -> dict[str, Any] | None:
        """For a step that only llguidance's `%json` can hold. The bounds are rounded outwards."""
        if self.step is None or self.step in _POWERS_OF_TEN:
            return None
        schema: dict[str, Any] = {"type": "number", "multipleOf": float(self.step)}
        if self.step.denominator == 1:
            schema = {"type": "integer", "multipleOf": int(self.step)}
        if self.least is not None and abs(self.least) <= _MAX_FLOAT_BOUND:
            schema["minimum"] = math.floor(self.least)
        if self.most is not None and abs(self.most) <= _MAX_FLOAT_BOUND:
            schema["maximum"] = math.ceil(self.most)
        return schema

    def as_terminal(self) -> str:
        fraction, exponent = _FRACTION, "/[eE][+-]?[0-9]+/?"
        if self.step is not None:
            places = _POWERS_OF_TEN.index(self.step)
            fraction, exponent = rf"(?:\.[0-9]{{1,{places}}})?" if places else "", ""
        conditions = [f"/{_INTEGER}{fraction}/", *(f"~{_equal(it)}" for it in self.excluded)]
        if self.least is not None:
            conditions.append(_at_least(self.least))
        if self.most is not None:
            conditions.append(f"(~({_at_least(self.most)}) | {_equal(self.most)})")
        if not self.is_plain:
            conditions.append(r"~/-0(?:\.0+)?/")  # Else a minus sign could lead only to zero.
            # An exponent cannot cross a bound of zero, unless it is so small that it rounds to it.
            has_sign_only = exponent and not self.least and not self.most
            exponent = "/[eE][+-]?[0-2]?[0-9]{1,2}/?" if has_sign_only else ""
        return f"({' & '.join(conditions)}) {exponent}"


def number_of(parts: list[dict[str, Any]], is_integer: bool) -> Number | None:
    """What fits all of the parts. None if no number does."""
    is_exact = True

    def given(*keywords: str) -> list[Fraction]:
        nonlocal is_exact
        values = [Fraction(str(part[key])) for part in parts for key in keywords if key in part]
        short = [it for it in values if abs(it) < _SCALE and _SCALE % it.denominator == 0]
        is_exact &= short == values
        return short

    least = max(given("minimum", "exclusiveMinimum"), default=None)
    most = min(given("maximum", "exclusiveMaximum"), default=None)
    excluded = sorted({*given("exclusiveMinimum", "exclusiveMaximum")} & {least, most})
    step = Fraction(1) if is_integer else None
    for divisor in given("multipleOf"):
        both = divisor if step is None else step * (divisor / step).numerator
        is_exact &= _is_small(both)
        step = both if _is_small(both) else step
    if step is not None:  # Each bound moves inwards, to the nearest multiple that is allowed.
        if least is not None:
            least = step * (least // step + 1 if least in excluded else math.ceil(least / step))
        if most is not None:
            most = step * (math.ceil(most / step) - 1 if most in excluded else most // step)
        excluded = []
    if least is not None and most is not None and (least > most or (least == most and excluded)):
        return None
    if schema := Number(least, most, excluded, step, is_exact).as_schema():
        is_exact &= (schema.get("minimum"), schema.get("maximum")) == (least, most)
    return Number(least, most, excluded, step, is_exact)


def _is_small(step: Fraction) -> bool:
    counts = (step / unit for unit in _POWERS_OF_TEN)
    return any(count.denominator == 1 and count <= _MAX_REMAINDERS for count in counts)


def _digits(value: Fraction) -> tuple[str, str]:
    """Before and after the point, with no sign and no trailing zeros."""
    whole, rest = divmod(abs(value), 1)
    return str(whole), f"{int(rest * _SCALE):0{_MAX_DIGITS}}".rstrip("0")


def _equal(value: Fraction) -> str:
    whole, fraction = _digits(value)
    zeros = rf"\.{fraction}0*" if fraction else r"(?:\.0+)?"
    return f"/{'-' * (value < 0)}{whole}{zeros}/"


def _at_least(bound: Fraction) -> str:
    """A Lark expression. It is only right for texts that are numbers with no exponent."""
    if bound < 0:
        return f'(~("-" {_at_least(-bound)}) | {_equal(bound)})'
    whole, fraction = _digits(bound)
    digits = (whole + fraction).rstrip("0") or "0"
    wholes, fractions = [f"[0-9]{{{len(whole) + 1},}}"], ""
    for index, digit in enumerate(map(int, digits)):  # It has the bound's digits up to this one.
        lowest = digit + (index < len(digits) - 1)
        if lowest <= 9 and index < len(whole):
            wholes.append(f"{whole[:index]}[{lowest}-9][0-9]{{{len(whole) - index - 1}}}")
        elif lowest <= 9:
            fractions += rf"|{whole}\.{digits[len(whole) : index]}[{lowest}-9][0-9]*"
    return f"/(?:{'|'.join(wholes)}){_FRACTION}{fractions}/"
