"""Arguments that are almost JSON, turned into JSON as they stream.

Keys may be bare, strings have the format's quotes, and True, False and None may be Python's.
"""

import functools
import json
import re
from collections.abc import Callable

from tokenmill.text.reply.reader import Emit, Reader, Reading

_OPENERS = {"{": "{}", "[": "[]", "(": "[]"}
_KEY = re.compile(r"[^\s:=,(){}\[\]]*")
_WORD = re.compile(r"[^,(){}\[\]]*")
_HEX = re.compile(r"[0-9a-fA-F]")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaping(emit: Emit) -> Callable[[str], object]:
    """Emits text as the inside of a JSON string."""
    return lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1])


def bare_value(word: str) -> str:
    """A constant or a number as JSON. Empty for any other text."""
    return _CONSTANTS.get(word.lower()) or (word if _NUMBER.fullmatch(word) else "")


def copy_members(
    reader: Reader, emit: Emit, quotes: tuple[str, ...], has_escapes: bool
) -> Reading[None]:
    """An object, whose opening bracket has been read. It stays unfinished if the text ends."""
    copy_string = functools.partial(_copy_string, reader, emit, has_escapes)
    emit("{")
    closers, is_first, is_key = ["}"], True, True
    while closers:
        yield from reader.read_space()
        if not (character := (yield from reader.peek())):
            return
        if character in ",)]}" or (character in ":=" and not is_key):
            yield from reader.accept(character)
            if character in ")]}":
                emit(closers.pop())
                is_first, is_key = False, closers[-1:] == ["}"]
            continue
        if is_key or closers[-1] == "]":
            emit("" if is_first else ", ")
        is_first = False
        if quote := (yield from reader.next_of(quotes)):
            yield from copy_string(quote)
        elif character in _OPENERS:
            yield from reader.accept(character)
            opener, closer = _OPENERS[character][:1], _OPENERS[character][1:]
            emit(opener)
            closers.append(closer)
            is_first, is_key = True, closer == "}"
            continue
        else:
            word = (yield from reader.read_run(_KEY if is_key else _WORD)).strip()
            emit(("" if is_key else bare_value(word)) or json.dumps(word, ensure_ascii=False))
        emit(": " if is_key else "")
        is_key = not is_key and closers[-1] == "}"


def _copy_string(reader: Reader, emit: Emit, has_escapes: bool, quote: str) -> Reading[None]:
    yield from reader.accept(quote)
    emit('"')
    ends = (quote, "\\") if has_escapes else (quote,)
    while end := (yield from reader.copy_up_to(ends, escaping(emit))):
        yield from reader.accept(end)
        if end == quote:
            emit('"')
            return
        yield from _copy_escape(reader, emit)


def _copy_escape(reader: Reader, emit: Emit) -> Reading[None]:
    letter = yield from reader.peek()
    yield from reader.accept(letter)
    digits = ""
    while len(digits) < _HEX_DIGITS.get(letter, 0) and _HEX.match(
        digit := (yield from reader.peek())
    ):
        yield from reader.accept(digit)
        digits += digit
    if len(digits) == _HEX_DIGITS.get(letter) and int(digits, 16) <= 0x10FFFF:
        emit(json.dumps(chr(int(digits, 16)))[1:-1])
    elif letter and letter in '"\\/bfnrt':
        emit(f"\\{letter}")
    else:
        escaping(emit)(letter if letter == "'" else f"\\{letter}{digits}")
