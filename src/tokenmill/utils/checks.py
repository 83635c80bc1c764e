"""Checks of single values. Each returns the value in its plain type, or names the bad field."""

import math
import numbers
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import NoReturn

from tokenmill.exceptions import VLLMValidationError
from tokenmill.utils.unicode import require_unicode

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def refuse(name: str, expected: str, value: object) -> NoReturn:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits.
        shown = "a number too large to print"
    raise VLLMValidationError(
        f"{name} must be {expected}, got {shown}.", parameter=name, value=value
    )


def integer(name: str, value: object, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        refuse(name, "an integer", value)
    if int(value) < low:
        refuse(name, f"at least {low}", value)
    if int(value) > high:
        refuse(name, f"at most {high}", value)
    return int(value)


def number(name: str, value: object, low: float, high: float, *, low_open: bool = False) -> float:
    """A real number from `low` to `high`. NaN fails every comparison, and so is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        refuse(name, "a number", value)
    try:
        result = float(value)
    except OverflowError:
        result = math.nan
    if not low <= result <= high or (low_open and result == low):
        refuse(name, f"in {'(' if low_open else '['}{low:g}, {high:g}]", value)
    return result


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        refuse(name, "true or false", value)
    return bool(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, f"one of {', '.join(choices)}", value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    require_unicode(value, name)
    return value


def items(name: str, value: object, most: int | None = None) -> list[object]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        refuse(name, "a list", value)
    result = list(value)
    if most is not None and len(result) > most:
        refuse(name, f"at most {most} items long", len(result))
    return result


def token_ids(name: str, value: object, vocab_size: int = 2**31) -> list[int]:
    ids = [each if type(each) is int else integer(name, each) for each in items(name, value)]
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            refuse(name, f"made of token ids in the vocabulary (0 to {vocab_size - 1})", extreme)
    return ids


def quantity(name: str, value: object, low: int) -> int:
    """An integer, or text such as "8k" (8,000) or "8K" (8,192)."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d{1,19}(?:\.\d+)?)([kmgKMG]?)", value.strip())
        if match is None:
            refuse(name, "an integer, or a size such as 8k (8,000) or 8K (8,192)", value)
        value = round(float(match[1]) * _UNITS[match[2]])
    return integer(name, value, low)
