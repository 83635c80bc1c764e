"""Reads the JSON objects of a file of any size: JSON Lines, one array, or indented objects."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from tokenmill.exceptions import TokenmillError
from tokenmill.utils.textfile import UNDECODABLE, read_pieces

T = TypeVar("T")

PIECE_CHARACTERS = 2**16
_MAX_ROW_CHARACTERS = 2**30  # One row may be a whole benchmark result, with all of its text.

# Joining files with `cat` leaves the byte-order mark of each between the rows.
_BLANK = re.compile(r"[\s\ufeff]*")
_LINE = re.compile(r"[^\n]*")
_SPACE = re.compile(r"[ \t]*")
_DECODER = json.JSONDecoder()
_PAIRS_DECODER = json.JSONDecoder(object_pairs_hook=list)  # It keeps a key that is repeated.


class JsonRow(NamedTuple):
    path: Path
    line: int  # Where the row starts.
    value: dict[str, Any]

    def to(self, shape: type[T]) -> T:
        """The row as `shape`. A number may have been saved as text."""
        try:
            return msgspec.convert(self.value, shape, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.error(str(error)) from None

    def error(self, problem: str) -> TokenmillError:
        return _error(self.path, self.line, problem)


class BrokenRow(NamedTuple):
    line: int
    problem: str


def read_rows(path: Path) -> Iterator[JsonRow]:
    """Every row of the file. A broken row is an error, and so is a file with no rows."""
    row = None
    for row in RowScanner(path, read_pieces(path, PIECE_CHARACTERS), _MAX_ROW_CHARACTERS).rows():
        if isinstance(row, BrokenRow):
            raise _error(path, *row)
        yield row
    if row is None:
        raise TokenmillError(f"{path} has no rows")


class _RowError(Exception):
    pass


class RowScanner:
    """Holds one row and one piece of the text at a time.

    In JSON Lines it carries on after a broken line. In any other layout nothing tells where a
    broken row ends, so it raises. It also raises if one row or line hides several rows, which
    shows in `id_key`, a key that each row has once.
    """

    def __init__(
        self, path: Path, pieces: Iterable[str], max_row_characters: int, id_key: str = ""
    ) -> None:
        self._path = path
        self._pieces = iter(pieces)
        self._max_row_characters = max_row_characters
        self._id_key = id_key
        self._num_ids = 0  # In the text that the current row has passed.
        self._text = ""
        self._position = 0
        self._line = 1
        self._column = 0

    def rows(self) -> Iterator[JsonRow | BrokenRow]:
        in_array, is_json_lines, last_line = False, True, 0
        while character := self._next_after(_BLANK):
            line, column, self._num_ids = self._line, self._column, 0
            if character == "," or (character == "]" and in_array):
                in_array &= character == ","
                self._advance(1)
                continue
            if character == "[" and not in_array:
                self._advance(1)
                if in_array := self._next_after(_SPACE) in ("{", "]", "\n"):
                    continue
            try:
                if character != "{":
                    raise _RowError("it is not a JSON object")
                row = self._row()
            except _RowError as problem:
                if in_array or not is_json_lines or not self._skip_line(column, line == last_line):
                    raise self._would_lose_rows(line, str(problem)) from None
                yield BrokenRow(line, str(problem))
            else:
                is_json_lines &= last_line < line == self._line
                last_line = self._line
                yield row
        if in_array:  # The file was cut short, and nobody can say how many rows it has lost.
            raise _error(self._path, self._line, "the file ends before its array is closed")

    def _row(self) -> JsonRow:
        value, length = self._decode()
        line, start = self._line, self._position
        if self._text.find(UNDECODABLE, start, start + length) >= 0:
            raise _RowError("it has bytes that are not text; save the file as UTF-8")
        self._advance(length)
        if self._num_ids > 1:
            pairs, _ = _PAIRS_DECODER.raw_decode(self._text, start)
            if sum(key == self._id_key for key, _ in pairs) != 1:
                raise self._would_lose_rows(line, f"it holds more than one {self._id_key}")
        return JsonRow(self._path, line, value)

    def _decode(self) -> tuple[dict[str, Any], int]:
        """The object that starts here, and its length."""
        too_long = f"it is longer than {self._max_row_characters:,} characters"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend a fault on a finished line.
                if self._text.find("\n", error.pos) < 0:
                    num_held = len(self._text) - self._position
                    if num_held > self._max_row_characters:
                        raise _RowError(too_long) from None
                    if self._read_more(num_held):
                        continue
                raise _RowError(self._describe(error)) from None
            except (RecursionError, ValueError):
                raise _RowError("it is nested too deeply or has too long a number") from None
            if end - self._position > self._max_row_characters:
                raise _RowError(too_long)
            return value, end - self._position

    def _describe(self, error: json.JSONDecodeError) -> str:
        line, column = self._place_of(error.pos)
        place = f"line {line}, column {column + 1}"
        return f"it is not valid JSON ({error.msg.removesuffix(' at')}: {place})"

    def _would_lose_rows(self, line: int, problem: str) -> TokenmillError:
        advice = "Skipping it would lose other rows. Mend it, or put each row on a line of its own."
        return _error(self._path, line, f"{problem}. {advice}")

    def _skip_line(self, column: int, follows_row: bool) -> bool:
        """False if the line held other rows too, or if its row goes on in indented lines."""
        self._next_after(_LINE)
        goes_on = self._next_after(_BLANK) and self._column > column
        return self._num_ids + follows_row <= 1 and not goes_on

    def _next_after(self, run: re.Pattern[str]) -> str:
        """Skips a run of any length. Returns the next character, which is empty at the end."""
        while True:
            if self._position > PIECE_CHARACTERS:
                self._drop_passed_text()
            found = run.match(self._text, self._position)
            assert found is not None
            self._advance(found.end() - self._position)
            if self._position < len(self._text) or not self._read_more(1):
                return self._text[self._position : self._position + 1]

    def _place_of(self, end: int) -> tuple[int, int]:
        """The line and column of a position that lies ahead."""
        last_break = self._text.rfind("\n", self._position, end)
        if last_break < 0:
            return self._line, self._column + end - self._position
        return self._line + self._text.count("\n", self._position, end), end - last_break - 1

    def _advance(self, length: int) -> None:
        end = self._position + length
        if self._id_key:  # A key counts where it ends, since it may begin in the piece before.
            start = max(0, self._position - len(self._id_key) - 1)
            self._num_ids += self._text.count(f'"{self._id_key}"', start, end)
        self._line, self._column = self._place_of(end)
        self._position = end

    def _read_more(self, num_wanted: int) -> bool:
        """False if the text has ended."""
        pieces = []
        for piece in self._pieces:
            pieces.append(piece)
            if (num_wanted := num_wanted - len(piece)) <= 0:
                break
        self._text += "".join(pieces)
        return bool(pieces)

    def _drop_passed_text(self) -> None:
        start = self._position - len(self._id_key) - 1
        self._text, self._position = self._text[start:], self._position - start


def _error(path: Path, line: int, problem: str) -> TokenmillError:
    return TokenmillError(f"{path}, line {line}: {problem}")
