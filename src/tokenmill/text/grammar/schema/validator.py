"""Judges whole values with jsonschema-rs, within a count of work.

The library follows references for as long as they go on, and holds the GIL meanwhile. So each step
down into a value, and each pattern, comes back through a keyword of ours that counts it.
"""

import contextlib
import contextvars
from collections.abc import Iterable
from typing import Any

import jsonschema_rs

from tokenmill.text.grammar.schema.nodes import IN_PLACE, SchemaProblem, Subschema, holds_schemas
from tokenmill.text.grammar.schema.patterns import has_assertions
from tokenmill.text.grammar.schema.work import Work
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.unicode import excerpt

MAX_DEPTH = 100  # Of a value.
MAX_PATTERN_BYTES = 64 << 20  # Of all patterns, compiled.
_PATTERN_SIZES = (32 << 10, 512 << 10, 10 << 20)  # Each counts as the first of these that holds it.
_MAX_IN_PLACE_DEPTH = 32
_MAX_IN_PLACE_SIZE = 20_000
_MAX_REPEATS = 200_000  # Of all that is written out.
_ANYTHING = Subschema()
_CALL_WORK = 10
_PATTERN_WORK = 100
# Only a pattern with assertions backtracks. It gets the few first, which cost little work.
_FEW_BACKTRACKS, _MAX_BACKTRACKS = 500, 100_000


class Pattern:
    def __init__(self, source: str) -> None:
        limits = [_FEW_BACKTRACKS] * has_assertions(source) + [_MAX_BACKTRACKS]
        for size in _PATTERN_SIZES:
            check_cancelled()
            with contextlib.suppress(ValueError):
                self._attempts = [_compiled({"pattern": source}, size, it) for it in limits]
                self.size = size * len(limits)
                return
        raise SchemaProblem(f"the pattern {excerpt(source, 80)!r} is invalid or too large")

    def is_found(self, text: object, work: Work) -> bool:
        if not isinstance(text, str):
            return True
        costs = (_PATTERN_WORK + len(text), _MAX_BACKTRACKS // 4 + len(text) ** 2 // 200)
        for compiled, cost in zip(self._attempts, costs, strict=False):
            work.left -= cost
            if work.left < 0:
                break
            error = next(compiled.iter_errors(text), None)
            if error is None or isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
                return error is None
        work.left = -1  # It gave up, which under `not` must not pass for a mismatch.
        return False


class Validator:
    """Once its schemas have been added, it is safe to share between threads."""

    def __init__(self) -> None:
        self._compiled: dict[Subschema, tuple[jsonschema_rs.Validator, int]] = {}  # And its work.
        self._checks: list[Subschema | Pattern] = []  # What the numbers of our keyword stand for.
        self._patterns: dict[str, Pattern] = {}
        self._num_repeats = self._pattern_bytes = 0

    def pattern(self, source: str) -> Pattern:
        if source not in self._patterns:
            self._patterns[source] = Pattern(source)
            self._reserve(self._patterns[source])
        return self._patterns[source]

    def add(self, nodes: Iterable[Subschema]) -> None:
        pending = list(nodes)
        while pending:
            check_cancelled()
            if (node := pending.pop()) not in self._compiled:
                before = self._num_repeats
                schema = self._written(node, pending, 0, before + _MAX_IN_PLACE_SIZE)
                try:
                    self._compiled[node] = _compiled(schema), self._num_repeats - before
                except ValueError as error:
                    raise SchemaProblem(excerpt(str(error).partition("\n")[0])) from None

    def is_valid(self, nodes: Iterable[Subschema], value: object, work: Work) -> bool:
        token = _RUN.set((self, work))
        try:
            return all(self._passes(node, value, work) for node in nodes) and work.left >= 0
        finally:
            _RUN.reset(token)

    def passes_check(self, number: int, value: object, work: Work) -> bool:
        check = self._checks[number]
        if isinstance(check, Pattern):
            return check.is_found(value, work)
        return self._passes(check, value, work)

    def _passes(self, node: Subschema, value: object, work: Work) -> bool:
        compiled, size = self._compiled[node]
        work.left -= (
            size * (1 + len(value) // 8 if isinstance(value, list | dict) else 1) + _CALL_WORK
        )
        if work.depth > MAX_DEPTH:
            work.left = -1
        work.depth += 1
        try:
            return work.left >= 0 and compiled.is_valid(value)
        except (ValueError, RecursionError):  # The value is too deep for the library.
            work.left = -1
            return False
        finally:
            work.depth -= 1

    def _reserve(self, pattern: Pattern) -> None:
        self._pattern_bytes += pattern.size
        if self._pattern_bytes > MAX_PATTERN_BYTES:
            raise SchemaProblem(f"its patterns take over {MAX_PATTERN_BYTES >> 20} MiB to check")

    def _number(self, check: Subschema | Pattern) -> int:
        self._checks.append(check)
        return len(self._checks) - 1

    def _written(
        self, node: Subschema, pending: list[Subschema], depth: int, most: int, times: int = 1
    ) -> dict[str, Any]:
        """With all that describes the same value written out, so the library meets no `$ref`."""
        keywords = node.keywords
        if "unevaluatedProperties" in keywords or "unevaluatedItems" in keywords:
            times *= 4  # The library goes through all below these several times.
        self._num_repeats += times + times * sum(
            len(value) // 16 for value in keywords.values() if isinstance(value, list | dict)
        )
        if depth > _MAX_IN_PLACE_DEPTH or self._num_repeats > min(most, _MAX_REPEATS):
            raise SchemaProblem("its parts are nested too deeply, or too often, to be checked")

        def write(keyword: str, child: Subschema) -> dict[str, Any]:
            if keyword in IN_PLACE or (child.is_leaf() and len(child.keywords.get("enum", ())) < 9):
                return self._written(child, pending, depth + (keyword in IN_PLACE), most, times)
            pending.append(child)
            return {"x-check": self._number(child)}

        schema: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if keyword == "pattern":
                keyword, value = "x-check", self._number(self.pattern(value))
            elif isinstance(value, Subschema):
                value = write(keyword, value)
            elif holds_schemas(keyword) and isinstance(value, list):
                value = [write(keyword, child) for child in value] or [False]
            elif holds_schemas(keyword):
                value = {name: write(keyword, child) for name, child in value.items()}
            schema[keyword] = value
        if patterns := list(map(self.pattern, keywords.get("patternProperties", ()))):
            # The library matches keys with copies of its own, so ours go first and count the work.
            pending.append(_ANYTHING)
            has_work_left = {"x-check": self._number(_ANYTHING)}
            tries = [{"anyOf": [{"x-check": self._number(it)}, has_work_left]} for it in patterns]
            for pattern in patterns:
                self._reserve(pattern)
            return {"allOf": [{"propertyNames": {"allOf": tries}}, schema]}
        return schema


# The library passes a keyword nothing but the value.
_RUN: contextvars.ContextVar[tuple[Validator, Work]] = contextvars.ContextVar("run")


class _Check:
    def __init__(self, parent_schema: object, number: int, schema_path: object) -> None:
        self._number = number

    def validate(self, instance: object) -> None:
        validator, work = _RUN.get()
        if not validator.passes_check(self._number, instance, work):
            raise ValueError


def _compiled(
    schema: dict[str, Any],
    pattern_size: int = _PATTERN_SIZES[-1],
    backtracks: int = _MAX_BACKTRACKS,
) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator(
        schema,
        keywords={"x-check": _Check},
        validate_formats=True,
        pattern_options=jsonschema_rs.FancyRegexOptions(
            backtracks, size_limit=pattern_size, dfa_size_limit=_PATTERN_SIZES[0]
        ),
        offline=True,
    )
