"""Lets a parser of streamed text be written as if all of the text were there.

A parser is a generator. Each reading method yields when it cannot decide without more text, and
is resumed when some has arrived. No decision depends on where the text was split, so a streamed
reply and a plain one parse alike by construction.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_INSIDE_STRING = re.compile(r'[^"\\]*')
_OUTSIDE_STRING = re.compile(r'[^"{}\[\]]*')
_JSON_WORD = re.compile(r"[\w.+-]*")


@functools.cache
def _run_without(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the characters with which none of the markers begins."""
    return re.compile(f"[^{re.escape(''.join({marker[0] for marker in markers}))}]*")


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._recording: list[str] | None = None

    def extend(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def end(self) -> None:
        self._ended = True

    def unread(self, text: str) -> None:
        self._text = text + self._text[self._position :]
        self._position = 0

    def record(self) -> None:
        """Keeps what is read from here on, in case it is not what it seems to be."""
        self._recording = []

    def stop_recording(self) -> str:
        recorded, self._recording = self._recording or [], None
        return "".join(recorded)

    def peek(self) -> Reading[str]:
        """The next character, left unread. Empty at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def accept(self, literal: str, even_if_cut: bool = False) -> Reading[bool]:
        """Reads `literal` if it comes next; with `even_if_cut`, also if the text ends inside it."""
        while (ahead := self._text[self._position : self._position + len(literal)]) != literal:
            if not literal.startswith(ahead) or (self._ended and not even_if_cut):
                return False
            if self._ended:
                break
            yield
        self._take(len(ahead))
        return True

    def read_run(self, characters: re.Pattern[str]) -> Reading[str]:
        """`characters` is a character class with a star."""
        parts: list[str] = []
        yield from self._copy_run(characters, parts.append)
        return "".join(parts)

    def read_space(self) -> Reading[str]:
        return self.read_run(_SPACE)

    def copy_rest(self, emit: Emit) -> Reading[None]:
        while (yield from self.peek()):
            emit(self._take(len(self._text) - self._position))

    def next_of(self, markers: tuple[str, ...]) -> Reading[str]:
        """The marker that comes next, left unread, or else an empty string."""
        for marker in markers:
            while (ahead := self._text[self._position : self._position + len(marker)]) != marker:
                if self._ended or not marker.startswith(ahead):
                    break
                yield
            else:
                return marker
        return ""

    def copy_up_to(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emits what precedes the first marker, and returns that unread. Empty if there is none."""
        before_marker = _run_without(markers)
        while True:
            yield from self._copy_run(before_marker, emit)
            if (marker := (yield from self.next_of(markers))) or not (yield from self.peek()):
                return marker
            emit(self._take(1))

    def copy_json(self, emit: Emit) -> Reading[None]:
        """Emits one JSON value as it is written. Only its quotes and brackets are examined."""
        opening = yield from self.peek()
        if opening not in ('"', "{", "["):
            yield from self._copy_run(_JSON_WORD, emit)
            return
        emit(self._take(1))
        yield from (self._copy_rest_of_string if opening == '"' else self.copy_rest_of_json)(emit)

    def copy_rest_of_json(self, emit: Emit) -> Reading[None]:
        """The same from inside an object or an array, between two of its tokens."""
        depth = 1
        while depth:
            yield from self._copy_run(_OUTSIDE_STRING, emit)
            if not (character := (yield from self.peek())):
                return
            emit(self._take(1))
            if character == '"':
                yield from self._copy_rest_of_string(emit)
            else:
                depth += 1 if character in "{[" else -1

    def _copy_rest_of_string(self, emit: Emit) -> Reading[None]:
        while True:
            yield from self._copy_run(_INSIDE_STRING, emit)
            character = yield from self.peek()
            emit(self._take(len(character)))
            if character != "\\":
                return
            emit(self._take(len((yield from self.peek()))))

    def _copy_run(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        while (yield from self.peek()):
            run = characters.match(self._text, self._position)
            if not run or not run[0]:
                return
            emit(self._take(len(run[0])))

    def _take(self, length: int) -> str:
        text = self._text[self._position : self._position + length]
        self._position += length
        if self._recording is not None:
            self._recording.append(text)
        return text
