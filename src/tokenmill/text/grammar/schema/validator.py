"""Judges whole values with jsonschema-rs, within a count of work.

The library follows references for as long as they go on, and holds the GIL meanwhile. So each step
down into a value, and each pattern, comes back through a keyword of ours that counts it.
"""

import contextvars
from collections.abc import Iterable
from typing import Any

import jsonschema_rs

from tokenmill.text.grammar.schema.nodes import IN_PLACE, Node, SchemaProblem, holds_schemas
from tokenmill.text.grammar.schema.work import Work
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.unicode import excerpt

MAX_DEPTH = 100  # Of a value.
MAX_PATTERNS = 256
_MAX_IN_PLACE_DEPTH = 32
_MAX_IN_PLACE_SIZE = 20_000
_MAX_REPEATS = 200_000  # Of all that is written out.
_CALL_WORK = 10
_PATTERN_WORK = 100
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=20_000, size_limit=10 << 20)


class Pattern:
    def __init__(self, source: str) -> None:
        check_cancelled()
        try:
            self._compiled = _compiled({"pattern": source})
        except ValueError:
            raise SchemaProblem(
                f"the pattern {excerpt(source, 80)!r} is invalid or too large"
            ) from None

    def is_found(self, text: object, work: Work) -> bool:
        work.left -= _PATTERN_WORK + (len(text) if isinstance(text, str) else 0)
        if work.left < 0:
            return False
        error = next(self._compiled.iter_errors(text), None)
        if error and not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
            work.left = -1  # It gave up, which under `not` must not pass for a mismatch.
        return error is None


class Validator:
    """Nodes are added while a schema compiles. After that it is safe to share between threads."""

    def __init__(self) -> None:
        self._compiled: dict[Node, tuple[jsonschema_rs.Validator, int]] = {}  # And its work.
        self._checks: list[Node | Pattern] = []  # What the numbers of our keyword stand for.
        self._patterns: dict[str, Pattern] = {}
        self._num_repeats = 0

    def pattern(self, source: str) -> Pattern:
        if source not in self._patterns:
            if len(self._patterns) == MAX_PATTERNS:
                raise SchemaProblem(f"it needs more than {MAX_PATTERNS} patterns to be checked")
            self._patterns[source] = Pattern(source)
        return self._patterns[source]

    def add(self, nodes: Iterable[Node]) -> None:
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

    def is_valid(self, nodes: Iterable[Node], value: object, work: Work) -> bool:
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

    def _passes(self, node: Node, value: object, work: Work) -> bool:
        compiled, size = self._compiled[node]
        work.left -= (
            size * (1 + len(value) // 8 if isinstance(value, list | dict) else 1) + _CALL_WORK
        )
        if work.depth > MAX_DEPTH:
            work.left = -1
        work.depth += 1
        is_valid = work.left >= 0 and compiled.is_valid(value)
        work.depth -= 1
        return is_valid

    def _number(self, check: Node | Pattern) -> int:
        self._checks.append(check)
        return len(self._checks) - 1

    def _written(self, node: Node, pending: list[Node], depth: int, most: int) -> dict[str, Any]:
        """With all that describes the same value written out, so the library meets no `$ref`."""
        keywords = node.keywords
        self._num_repeats += 1 + sum(
            len(value) // 16 for value in keywords.values() if isinstance(value, list | dict)
        )
        if depth > _MAX_IN_PLACE_DEPTH or self._num_repeats > min(most, _MAX_REPEATS):
            raise SchemaProblem("its parts are nested too deeply, or too often, to be checked")

        def write(keyword: str, child: Node) -> dict[str, Any]:
            if keyword in IN_PLACE or (child.is_leaf() and len(child.keywords.get("enum", ())) < 9):
                return self._written(child, pending, depth + (keyword in IN_PLACE), most)
            pending.append(child)
            return {"x-check": self._number(child)}

        schema: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if keyword == "pattern":
                keyword, value = "x-check", self._number(self.pattern(value))
            elif isinstance(value, Node):
                value = write(keyword, value)
            elif holds_schemas(keyword) and isinstance(value, list):
                value = [write(keyword, child) for child in value] or [False]
            elif holds_schemas(keyword):
                value = {name: write(keyword, child) for name, child in value.items()}
            if keyword == "patternProperties":
                for source in value:
                    self.pattern(source)  # Each is compiled alone first, to count and to name it.
            schema[keyword] = value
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


def _compiled(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator(
        schema,
        keywords={"x-check": _Check},
        validate_formats=True,
        pattern_options=_PATTERNS,
        offline=True,
    )
