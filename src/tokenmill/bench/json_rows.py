"""Reads a file of JSON objects, be it JSON Lines, one array or objects spread over many lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokenmill.exceptions import TokenmillError
from tokenmill.utils.textfile import read_text

T = TypeVar("T")

# Joining files with `cat` leaves the byte-order mark of each between the rows.
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int  # Where the row starts.
    value: Any

    def to(self, shape: type[T]) -> T:
        """The row as `shape`. A number may have been saved as text."""
        try:
            return msgspec.convert(self.value, shape, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.error(str(error)) from None

    def error(self, problem: str) -> TokenmillError:
        return TokenmillError(f"{self.path}, line {self.line}: {problem}")


def read_rows(path: Path) -> list[Row]:
    rows = list(_Scanner(path, read_text(path)).rows())
    if not rows:
        raise TokenmillError(f"{path} has no rows")
    return rows


class _Scanner:
    """Lets the JSON decoder find where each row ends, so that no string is ever split in two."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text
        self._position = 0
        self._line = 1

    def rows(self) -> Iterator[Row]:
        while self._peek():
            if self._take("["):
                yield from self._array_items()
            else:
                yield self._row()
            self._take(",")

    def _array_items(self) -> Iterator[Row]:
        while not self._take("]"):
            if not self._peek():
                raise self._error("the file ends before its array is closed")
            yield self._row()
            self._take(",")

    def _row(self) -> Row:
        try:
            value, end = _DECODER.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise self._error(
                f"not valid JSON ({error.msg.removesuffix(' at')}: {place})"
            ) from None
        except (RecursionError, ValueError):
            raise self._error("the row is nested too deeply or has too long a number") from None
        row = Row(self._path, self._line, value)
        self._move_to(end)
        return row

    def _peek(self) -> str:
        """Skips blanks and returns the next character, which is empty at the end of the file."""
        blank = _BLANK.match(self._text, self._position)
        assert blank is not None
        self._move_to(blank.end())
        return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _error(self, problem: str) -> TokenmillError:
        return Row(self._path, self._line, None).error(problem)
