"""Types of flag values. Each refuses what is out of range with a message that gives the range."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)

MAX_COUNT = 10_000_000
PAIRS: dict[str, Any] = {"nargs": "*", "action": "extend", "metavar": "KEY=VALUE"}


def number(
    kind: type[Number], expected: str, accepts: Callable[[Number], bool]
) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


count = number(int, f"a whole number from 0 to {MAX_COUNT:,}", lambda n: 0 <= n <= MAX_COUNT)
positive_count = number(
    int, f"a whole number from 1 to {MAX_COUNT:,}", lambda n: 0 < n <= MAX_COUNT
)
seed = number(int, "a whole number, 0 or more", lambda n: n >= 0)
finite = number(float, "a finite number", math.isfinite)
positive = number(float, "a finite number above 0", lambda x: 0 < x < math.inf)
positive_or_inf = number(float, "a number above 0, or inf", lambda x: x > 0)
seconds = number(float, "a number of seconds, 0 or more", lambda x: 0 <= x < math.inf)


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key.strip(), value.strip()
