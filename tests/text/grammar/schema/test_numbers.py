"""Bounds and divisors, judged by exact arithmetic."""

import itertools
import operator
import random
from decimal import Decimal

import pytest

from tests.support.fuzz import examples
from tests.text.constrained import can_write, random_output
from tokenmill.exceptions import VLLMValidationError

HOLDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, divisor: value % divisor == 0,
    "type": lambda value, _: value % 1 == 0,
}


def is_valid(schema, value):
    given = {key: 1 if it == "integer" else it for key, it in schema.items() if it != "number"}
    return all(HOLDS[key](value, Decimal(str(it))) for key, it in given.items())


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"maximum": 0.95}, ["0.9", "0.950", "-3"], ["0.951", "1"]),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.001", "0.5"], ["0", "0.0", "-0"]),
        ({"exclusiveMinimum": 0}, ["6.02e23", "1e-07"], ["0e1", "-1e1", "1e-999"]),
        ({"minimum": 1}, ["1.0"], ["1e-1"]),
        ({"type": "integer", "exclusiveMinimum": 2**53}, [str(2**53 + 1)], [str(2**53)]),
        ({"type": "integer", "maximum": 2**63 - 1}, [str(2**63 - 1)], [str(2**63)]),
        ({"minimum": 1e-60, "maximum": 1e60}, ["1e-60", "5"], ["0", "1e61"]),
    ],
)
def test_a_bound_holds_to_the_digit(compiler, tagged, bounds, good, bad):
    matcher = compiler.compile(json={"type": "number"} | bounds)
    assert [text for text in good + bad if can_write(tagged, matcher, text)] == good


@pytest.mark.fuzz
def test_random_ranges_allow_just_their_numbers(compiler, tagged):
    for seed in range(examples(50)):
        rng = random.Random(seed)
        ends = sorted(
            round(rng.choice([1, 10, 1000]) * rng.uniform(-1, 1), rng.randrange(4)) for _ in "ab"
        )
        schema = {"type": rng.choice(["number", "number", "integer"])}
        for end, name in zip(ends, ("Minimum", "Maximum"), strict=True):
            if rng.random() < 0.8:
                schema[rng.choice([name.lower(), f"exclusive{name}"])] = end
        if rng.random() < 0.4:
            schema["multipleOf"] = rng.choice([0.01, 0.1, 1, 0.5, 3])
        steps = map(Decimal, ["0", "0.001", "0.01", "0.1", "0.5", "1", "9"])
        near = {it for end in (*ends, 0) for n in range(4) for it in [Decimal(str(round(end, n)))]}
        values = {a + b * sign + 0 for a, b, sign in itertools.product(near, steps, (1, -1))}
        try:
            matcher = compiler.compile(json=schema)
        except VLLMValidationError:
            assert not any(is_valid(schema, value) for value in values), seed
            continue
        for value in values:
            text, copy = f"{value.normalize() + 0:f}", matcher.copy()
            is_taken = all(map(copy.accept, tagged.encode(text, False))) and copy.is_complete()
            assert is_taken == is_valid(schema, value), (schema, text)
        if schema.get("multipleOf") != 0.5:  # Then no start of a number is a dead end.
            text = random_output(tagged, matcher, rng)
            assert "e" in text.lower() or len(text) > 20 or is_valid(schema, Decimal(text)), seed
