"""Guesses a constrained reply's next token, from its mask, its own layout and the prompt.

Guesses are made as text and then tokenised, since a value is split otherwise after a quote than
after the space that it has in the prompt.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tokenmill.text.grammar.json_place import JsonPlace, Part, place_in

# How often each kind of guess is right, before a reply has shown otherwise.
_CHANCES = {
    "only text": 0.9,
    "one of two": 0.5,
    "one of many": 0.25,
    "named option": 0.45,
    "next key": 0.9,
    "same key": 0.9,
    "colon": 0.95,
    "value's type": 0.95,
    "boolean": 0.4,
    "opening": 0.9,
    "separator": 0.9,
    "closing": 0.7,
    "new name": 0.3,
    "new number": 0.6,
    "rest of a word": 0.9,
    "rest of a name": 0.9,
    "rest of a phrase": 0.55,
    "rest of a passage": 0.85,
    "end of a copy": 0.85,
    "end of a name": 0.8,
    "end of a value": 0.15,
}
# The prompt's end is searched. A search may cost that text's length times that of what is sought.
_PROMPT_TOKENS, _PROMPT_BYTES = 32_768, 128 << 10
_LONGEST_KEY = 64  # Bytes.
_FEW_TOKENS = 256  # A mask with more leaves the model free.
_LOOKAHEAD = 32  # Bytes of a guess that decide its first token.
_NEARBY = 400  # Bytes.
_MOST_SEARCHES = 32  # For the places of one text, and for the options of one mask.
_PASSAGE_WORDS = 6  # A copy of this length goes on past punctuation.
_ESCAPES = {b"\\": b"\\\\", b'"': b'\\"', b"\n": b"\\n", b"\t": b"\\t", b"\r": b"\\r"}
_LETTER = rb"[\w\x80-\xff]"
_WORD = re.compile(rb"\\.|(%s+)" % _LETTER)
_REST_OF_WORD = re.compile(rb"(?:[-.@/:']?%s)+" % _LETTER)
_REST_OF_NUMBER = re.compile(rb"(?:\.?[0-9])+")
_WORD_START = re.compile(rb"(?<!%s)(?<![0-9]\.)|(?<=\\[nt])" % _LETTER)
_REST_OF_NAME = re.compile(rb"(?: of| the| and| de| van)* [A-Z]")
_CLOSER = re.compile(rb"[\]}]")
_NAME = re.compile(rb"(?<=[a-z,:] )[A-Z]%s+" % _LETTER)
_NUMBER = re.compile(rb"(?<![\w.])[0-9](?:\.?[0-9])*")
_INDENT = re.compile(rb'\n([ \t]{0,40})["{\[\w-]')
_LAST_COLON = re.compile(rb'.*":(\s{0,41})\S', re.DOTALL)
_LAST_COMMA = re.compile(rb'.*[^\s,](\s{0,41},\s{0,41})"', re.DOTALL)

_Texts = Iterator[tuple[str, bytes]]  # The kind of each guess, and its text. The likeliest first.


class Guesser:
    def __init__(
        self,
        texts: Sequence[bytes],
        first_token: Callable[[bytes], int | None],
        vocab_size: int,
        prompt: Sequence[int],
    ) -> None:
        self._texts, self._first_token = texts, first_token
        self._vocab_size = vocab_size  # The model's. It cannot read the tokenizer's later tokens.
        text = b"".join(map(texts.__getitem__, prompt[-_PROMPT_TOKENS:]))[-_PROMPT_BYTES:]
        for character, escape in _ESCAPES.items():  # As a JSON string would copy it.
            text = text.replace(character, escape)
        self._prompt, self._lowered = text, text.lower()
        self._reply = b""
        self._copied_from = 0  # Where in the prompt the latest value seemed to be.

    def extend(self, token_ids: Sequence[int]) -> None:
        self._reply += b"".join(map(self._texts.__getitem__, token_ids))

    def guess(self, draft: Sequence[int], mask: bytes) -> tuple[int, str, float] | None:
        """A token that the mask allows after the draft, the kind of guess, and its usual chance."""
        reply = self._reply + b"".join(map(self._texts.__getitem__, draft))
        options = _Options(mask, self._texts)
        if options.count == 1:
            (only,) = options.few.values()
            return (only, "only token", 1.0) if only < self._vocab_size else None
        place = place_in(reply)
        texts = self._in_json(reply, place, options) if place else iter(())
        for kind, text in itertools.chain(texts, self._among(options.branches)):
            token = self._first_token(text[:_LOOKAHEAD]) if text else None
            if token is not None and token < self._vocab_size and mask[token // 8] >> token % 8 & 1:
                return token, kind, _CHANCES[kind]
        return None

    def _among(self, branches: list[bytes]) -> _Texts:
        if len(branches) > 1:
            words = (text for text in branches[:_MOST_SEARCHES] if len(text) > 2 and text.isalnum())
            found = max(((self._lowered.rfind(it.lower()), it) for it in words), default=(-1, b""))
            if found[0] >= 0:
                yield "named option", found[1]
        if 0 < len(branches) < 8:
            kind = {1: "only text", 2: "one of two"}.get(len(branches), "one of many")
            yield kind, max(branches, key=len)

    def _in_json(self, reply: bytes, place: JsonPlace, options: "_Options") -> _Texts:
        layout, written = _Layout(reply), place.written
        match place.part:
            case Part.KEY:
                yield from self._keys(reply, place, options.branches)
                if written and b'"' in options.few:
                    yield from (("colon", b'"' + text) for text in layout.after_key())
            case Part.AFTER_KEY:
                yield from (("colon", text) for text in layout.after_key())
            case Part.BEFORE_VALUE:
                starts = [b'"', *(opener + layout.opening for opener in (b"[", b"{"))]
                yield from _rests("value's type", written, (layout.colon + it for it in starts))
                yield from _rests("boolean", written, [layout.colon + b"true"])
                if written == layout.colon:
                    yield from self._new("new number", _NUMBER, reply)
                else:
                    yield from _rests("value's type", written, [layout.colon + b"0"])
            case Part.AFTER_OPENER:
                yield from _rests(
                    "opening", written[1:], (layout.opening + it for it in (b'"', b"{"))
                )
            case Part.AFTER_VALUE:
                yield from layout.after_value(written)
            case Part.WORD:
                yield from self._number(reply, written, layout)
            case Part.STRING if written:
                yield from self._string(reply, written, layout)
            case Part.STRING if not options.few:
                yield from self._new("new name", _NAME, reply)

    def _keys(self, reply: bytes, place: JsonPlace, branches: list[bytes]) -> _Texts:
        """Those that came soon after the last key, in an earlier object or in the prompt."""
        written, last, prompt = place.written, place.last_key, self._prompt
        if max(len(written), len(last)) > _LONGEST_KEY:
            return
        starts = tuple(written + branch for branch in branches)
        quoted = b'"%s":' % last
        before = reply.rfind(quoted, 0, max(reply.rfind(quoted), 0))
        if before >= 0 and (word := _next_word(reply, before + len(quoted), starts)):
            yield "same key", word[0][len(written) :]
        if last:
            ends = [start + len(last) for start in _word_starts(prompt, last)]
        else:
            ends = [it for start in starts[:_MOST_SEARCHES] for it in _word_starts(prompt, start)]
        pairs = [(end, word) for end in ends if (word := _next_word(prompt, end, starts))]
        if not last and not written:
            pairs = [(end, word) for end, word in pairs if _is_listed(prompt, word.end(), starts)]
        if pairs:
            _, word = min(pairs, key=lambda pair: (pair[1].start() - pair[0], pair[0]))
            yield "next key", word[0][len(written) :]

    def _string(self, reply: bytes, written: bytes, layout: "_Layout") -> _Texts:
        ending = "end of a value"
        if source := self._trace(reply, written, _REST_OF_WORD):
            copied, rest = source
            words = copied.split() or [b""]
            is_long, is_name = len(words) >= _PASSAGE_WORDS, words[-1][:1].isupper()
            if _REST_OF_WORD.match(rest):
                yield "rest of a word", rest
            elif is_name and _REST_OF_NAME.match(rest):
                yield "rest of a name", rest
            elif is_long:
                yield "rest of a passage", rest
            elif rest[:1] == b" " and words[-1].islower() and words[-1].isalpha():
                yield "rest of a phrase", rest
            elif len(copied) == len(written):
                ending = "end of a name" if rest[:1] == b" " else "end of a copy"
        for _, text in layout.after_value(b""):
            yield ending, b'"' + text

    def _number(self, reply: bytes, written: bytes, layout: "_Layout") -> _Texts:
        ending = "end of a value" if written[-1:].isdigit() else "end of a copy"
        if source := self._trace(reply, written, _REST_OF_NUMBER):
            if digits := _REST_OF_NUMBER.match(source[1]):
                yield "rest of a word", digits[0]
            ending = "end of a copy"
        for _, text in layout.after_value(b""):
            yield ending, text

    def _trace(
        self, reply: bytes, written: bytes, rest_of_word: re.Pattern[bytes]
    ) -> tuple[bytes, bytes] | None:
        """Finds a value's last words in the prompt. Returns them and what follows, from there."""
        words, prompt = written[-_NEARBY:].split(b" "), self._prompt
        earlier = reply[-_NEARBY - len(written) : -len(written)]

        def unlikeliness(start: int, end: int) -> tuple[bool, bool, int]:
            """A record seldom holds one value twice, and tends to follow its text's order."""
            rest = rest_of_word.match(prompt, end, end + _LOOKAHEAD)
            is_used = _has_word(earlier, prompt[start : rest.end() if rest else end])
            return is_used, start < self._copied_from, abs(start - self._copied_from)

        for count in sorted({min(len(words), most) for most in (12, 4, 2)}, reverse=True):
            tail = b" ".join(words[-count:])
            starts = _word_starts(prompt, tail) or _word_starts(self._lowered, tail.lower())
            if starts:
                start = min(starts, key=lambda it: unlikeliness(it, it + len(tail)))
                end = start + len(tail)
                if len(tail) > 2:
                    self._copied_from = start
                return prompt[start:end], prompt[end : end + _LOOKAHEAD]
        return None

    def _new(self, kind: str, pattern: re.Pattern[bytes], reply: bytes) -> _Texts:
        """The first value that the reply lacks, after the latest copy or else before it."""
        middle, recent = self._copied_from or len(self._prompt), reply[-_NEARBY:]
        for start in (middle, max(middle - _NEARBY // 2, 0)):
            for value in pattern.finditer(self._prompt, start, start + _NEARBY):
                if not _has_word(recent, value[0]):
                    yield kind, value[0]
                    return


class _Options:
    """What a mask allows."""

    def __init__(self, mask: bytes, texts: Sequence[bytes]) -> None:
        self.count = int.from_bytes(mask).bit_count()
        self.few: dict[bytes, int] = {}  # By their texts, unless they are many.
        if self.count <= _FEW_TOKENS:
            for place in np.flatnonzero(np.frombuffer(mask, np.uint8) != 0).tolist():
                ids = (8 * place + bit for bit in range(8) if mask[place] >> bit & 1)
                self.few.update((texts[id_], id_) for id_ in ids)

    @functools.cached_property
    def branches(self) -> list[bytes]:
        """The texts that are the start of no other."""
        pairs = itertools.pairwise([*sorted(self.few), b""])
        return [text for text, following in pairs if not following.startswith(text)]


class _Layout:
    """The white space that a reply has used lately, or else the usual."""

    def __init__(self, reply: bytes) -> None:
        self._recent = recent = reply[-_NEARBY:]
        colon, indents = _LAST_COLON.match(recent), _INDENT.findall(recent)
        self.colon = colon[1] if colon else b" "
        self._indent = b"\n" + indents[-1] if indents else b""
        self._level = max(indents, default=b"")[: math.gcd(*map(len, indents))] or b"  "
        self.opening = (self._indent or b"\n") + self._level if indents or not colon else b""

    def after_key(self) -> list[bytes]:
        return [b":" + self.colon + b'"', b":" + self.colon]

    def after_value(self, written: bytes) -> _Texts:
        *closed, written = _CLOSER.split(written)
        indent = self._indent[: max(len(self._indent) - len(self._level) * len(closed), 1)]
        commas = [b"," + (indent or self.colon)]
        if (comma := _LAST_COMMA.match(self._recent)) and (not indent or comma[1][:1] != b","):
            commas.insert(0, comma[1])
        yield from _rests("separator", written, (a + b for a in commas for b in (b'"', b"{")))
        outer = indent.removesuffix(self._level)
        ends = (outer + a + b for a in (b"}", b"]") for b in (b"," + outer, outer[:1], b""))
        yield from _rests("closing", written, ends)


def _rests(kind: str, written: bytes, texts: Iterable[bytes]) -> _Texts:
    return ((kind, text[len(written) :]) for text in texts if text.startswith(written))


def _word_starts(text: bytes, part: bytes) -> list[int]:
    """The latest places where `part` starts a word."""
    starts, end = [], len(text)
    for _ in range(_MOST_SEARCHES):
        if (start := text.rfind(part, 0, end)) < 0:
            break
        if _WORD_START.match(text, start):
            starts.append(start)
        end = start + len(part) - 1
    return starts


def _has_word(text: bytes, word: bytes) -> bool:
    return any(not text[it + len(word) :][:1].isalnum() for it in _word_starts(text, word))


def _next_word(text: bytes, position: int, starts: tuple[bytes, ...]) -> re.Match[bytes] | None:
    words = _WORD.finditer(text, position, position + _NEARBY)
    return next((word for word in words if word[1] and word[1].startswith(starts)), None)


def _is_listed(text: bytes, end: int, starts: tuple[bytes, ...]) -> bool:
    """Whether the word that ends there is a key of JSON, or has a comma and a key after it."""
    rest = text[end : end + _LOOKAHEAD]
    return rest.startswith(b'\\":') or (rest[:1] == b"," and rest[1:].lstrip().startswith(starts))
