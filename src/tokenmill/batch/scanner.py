"""Finds the JSON objects in a text of any size. A broken one spoils no other.

The text may be JSON Lines, one array, or objects spread over many lines.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenmill.utils.textfile import UNDECODABLE

# Joining files with `cat` leaves the byte-order mark of each between the rows.
_BLANK = re.compile(r"[\s\ufeff]*")
_LINE = re.compile(r"[^\n]*")
_SPACE = re.compile(r"[ \t]*")
_DECODER = json.JSONDecoder()


class Row(NamedTuple):
    line: int  # Where it starts.
    value: dict[str, Any]


class BadRow(NamedTuple):
    line: int
    problem: str


class _Broken(Exception):
    pass


class Scanner:
    """Holds one row and one piece of the text at a time."""

    def __init__(self, pieces: Iterable[str], max_row_characters: int) -> None:
        self._pieces = iter(pieces)
        self._max_row_characters = max_row_characters
        self._text = ""
        self._position = 0
        self._line = 1
        self._column = 0

    def rows(self) -> Iterator[Row | BadRow]:
        in_array = False
        while character := self._next_after(_BLANK):
            if character == "[" and not in_array:
                line = self._line
                self._advance(1)
                in_array = self._next_after(_SPACE) in ("{", "]", "\n")
                if not in_array:
                    yield self._give_up(line, "it is not a JSON object")
            elif character == "]" and in_array:
                in_array = False
                self._advance(1)
            elif character == ",":
                self._advance(1)
            elif character == "{":
                yield self._row()
            else:
                yield self._give_up(self._line, "it is not a JSON object")

    def _row(self) -> Row | BadRow:
        line, column = self._line, self._column
        try:
            value, length = self._decode()
        except _Broken as problem:
            self._advance(1)
            if self._next_after(_SPACE) == "\n":
                self._skip_indented_lines(column)
                return BadRow(line, str(problem))
            return self._give_up(line, str(problem))
        is_text = self._text.find(UNDECODABLE, self._position, self._position + length) < 0
        self._advance(length)
        if not is_text:
            return BadRow(line, "it has bytes that are not text; save the file as UTF-8")
        return Row(line, value)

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
                        raise _Broken(too_long) from None
                    if self._read_more(num_held):
                        continue
                raise _Broken(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (RecursionError, ValueError):
                raise _Broken("it is nested too deeply or has too long a number") from None
            if end - self._position > self._max_row_characters:
                raise _Broken(too_long)
            return value, end - self._position

    def _give_up(self, line: int, problem: str) -> BadRow:
        self._next_after(_LINE)
        return BadRow(line, problem)

    def _skip_indented_lines(self, column: int) -> None:
        """Passes the rest of an object that opened at `column` and is spread over many lines."""
        while (character := self._next_after(_BLANK)) and self._column > column:
            self._next_after(_LINE)
        if character == "}":
            self._advance(1)

    def _next_after(self, run: re.Pattern[str]) -> str:
        """Skips a run of any length. Returns the next character, which is empty at the end."""
        while True:
            found = run.match(self._text, self._position)
            assert found is not None
            self._advance(found.end() - self._position)
            if self._position < len(self._text) or not self._read_more(1):
                return self._text[self._position : self._position + 1]

    def _advance(self, length: int) -> None:
        start, end = self._position, self._position + length
        last_break = self._text.rfind("\n", start, end)
        self._line += self._text.count("\n", start, end)
        self._column = self._column + length if last_break < 0 else end - last_break - 1
        self._position = end

    def _read_more(self, num_wanted: int) -> bool:
        """Drops the text that has been passed. False if there is no more."""
        held = [self._text[self._position :]]
        for piece in self._pieces:
            held.append(piece)
            if (num_wanted := num_wanted - len(piece)) <= 0:
                break
        self._text, self._position = "".join(held), 0
        return len(held) > 1
