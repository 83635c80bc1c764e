"""Finds stop strings in text that arrives a token at a time."""

import bisect
import re
from collections.abc import Mapping, Sequence
from typing import Self

from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils import checks

_MAX_SPECIAL_TOKENS = 512  # In all of a request's stops.
_SURROGATES = range(0xD800, 0xD800 + _MAX_SPECIAL_TOKENS)  # No decoded text has these.
_LONGEST_BYTE_NAME = len("<0x0A>")


class StopStrings:
    """A request's stop strings. It never changes, so all of its choices share one."""

    def __init__(self, stops: Sequence[str], hidden: Mapping[int, str] | None = None) -> None:
        """`hidden` has the special tokens that the stops name but that the text leaves out.

        While stops are sought, a character stands in for each, so that no stop matches part of one.
        """
        hidden = hidden or {}
        self.stand_ins = dict(zip(hidden, map(chr, _SURROGATES), strict=False))  # By token id.
        self._removal = dict.fromkeys(map(ord, self.stand_ins.values()))
        self._as_given: dict[str, str] = {}
        if hidden:
            by_name = {hidden[token]: character for token, character in self.stand_ins.items()}
            names = re.compile("|".join(map(re.escape, sorted(by_name, key=len, reverse=True))))
            self._as_given = {names.sub(lambda it: by_name[it[0]], stop): stop for stop in stops}
            stops = [*stops, *self._as_given]  # The model may also spell a name in plain tokens.
        self._sorted = sorted(stops)
        self._first_characters = {stop[0] for stop in stops}
        groups: dict[str, list[str]] = {}
        for stop in stops:  # Each group keeps the caller's order, which breaks ties.
            groups.setdefault(stop[-1], []).append(stop)
        self._by_last_character = {last: tuple(group) for last, group in groups.items()}

    @classmethod
    def for_text_of(cls, tokenizer: Tokenizer, stops: Sequence[str], skips_special: bool) -> Self:
        joined, names = "\0".join(stops), tokenizer.added_tokens
        skipped = tokenizer.skipped_ids if skips_special else ()
        hidden = {token: names[token] for token in skipped if names[token] in joined}
        if len(hidden) > _MAX_SPECIAL_TOKENS:
            checks.refuse(
                "stop", f"made of at most {_MAX_SPECIAL_TOKENS} special tokens", len(hidden)
            )
        return cls(stops, hidden)

    def __len__(self) -> int:
        return len(self._sorted)

    def find(self, text: str, num_searched: int) -> tuple[str, int] | None:
        """The stop that ends first after `num_searched` characters, and where it ends."""
        for end, character in enumerate(text[num_searched:], num_searched + 1):
            candidates = self._by_last_character.get(character)
            if candidates and text.endswith(candidates, 0, end):
                return next(stop for stop in candidates if text.endswith(stop, 0, end)), end
        return None

    def as_given(self, stop: str) -> str:
        """A stop that `find` returned, with names in place of stand-ins."""
        return self._as_given.get(stop, stop)

    def without_stand_ins(self, text: str) -> str:
        return text.translate(self._removal) if self._removal else text

    def num_settled(self, text: str) -> int:
        """How many leading characters no later text can make part of a stop."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                rest = text[start:]
                index = bisect.bisect_right(self._sorted, rest)
                if index < len(self._sorted) and self._sorted[index].startswith(rest):
                    return start
        return len(text)


class StopCutter:
    """Spells in tokens the text that a stop string leaves, which may end inside a token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces = tokenizer.pieces
        self._token_of_byte = {
            piece[0]: token
            for name, token in sorted(tokenizer.get_vocab().items())
            if len(name) <= _LONGEST_BYTE_NAME
            and len(piece := tokenizer.naming.to_bytes(name)) == 1
            and token not in tokenizer.skipped_ids
        }

    def cut(self, output: list[int], stop: str, keeps_stop: bool) -> list[int] | None:
        """The last token of `output` completed `stop`. None if the rest cannot be spelt."""
        pieces, sought = [self._pieces[token] for token in output], stop.encode()
        data = b"".join(pieces)
        start = data.find(sought, max(len(data) - len(pieces[-1]) - len(sought) + 1, 0))
        if start < 0:
            return None
        end, length = start + len(sought) * keeps_stop, len(data)
        while length > end:
            length -= len(pieces.pop())
        rest = data[length:end]
        if not self._token_of_byte.keys() >= set(rest):
            return None
        return output[: len(pieces)] + [self._token_of_byte[byte] for byte in rest]
