"""Where in its JSON a reply seems to be, judged from its end alone.

The reply may have begun with a thought or a tag, or be no JSON at all. Only guesses rest on this.
"""

import enum
import re
from typing import NamedTuple

_REACH = 4096  # Bytes that are read.
_LEXEME = re.compile(rb'"((?:[^"\\\n]|\\.?)*+)("?)|[^\s,"\[\]{}]++')
_BRACKET = re.compile(rb"[\[\]{}]")


class Part(enum.Enum):
    KEY = enum.auto()
    STRING = enum.auto()
    WORD = enum.auto()  # A number, or `true` and the like.
    AFTER_KEY = enum.auto()  # Before the colon.
    BEFORE_VALUE = enum.auto()
    AFTER_OPENER = enum.auto()
    AFTER_VALUE = enum.auto()


class JsonPlace(NamedTuple):
    part: Part
    written: bytes  # What it has of that part, without a string's quote.
    last_key: bytes  # The latest that has its colon.


def place_in(text: bytes) -> JsonPlace | None:
    earliest = max(len(text) - _REACH, 0)
    if (colon := text.rfind(b'":', earliest)) >= 0:
        key, position = text[text.rfind(b'"', earliest, colon) + 1 : colon], colon + 2
    elif (position := max(text.rfind(b"{", earliest), text.rfind(b"[", earliest))) >= 0:
        key = b""
    else:
        return None
    part, bracket = Part.BEFORE_VALUE, b""
    for lexeme in _LEXEME.finditer(text, position):
        gap, position = text[position : lexeme.start()], lexeme.end()
        if part is not Part.BEFORE_VALUE and b"," not in gap:
            return None
        bracket = (_BRACKET.findall(gap) or [bracket])[-1]
        is_key = bracket != b"[" and (bool(bracket) or part is not Part.BEFORE_VALUE)
        if position == len(text) and not lexeme[2]:
            if lexeme[1] is None:
                return JsonPlace(Part.WORD, lexeme[0], key)
            return JsonPlace(Part.KEY if is_key else Part.STRING, lexeme[1], key)
        part = Part.AFTER_KEY if is_key else Part.AFTER_VALUE
    gap = text[position:]
    if (opener := max(gap.rfind(b"{"), gap.rfind(b"["))) >= 0:
        return JsonPlace(Part.AFTER_OPENER, gap[opener:], key)
    return JsonPlace(part, gap, key)
