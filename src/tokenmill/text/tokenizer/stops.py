"""Finds stop strings in text that arrives a token at a time."""

import bisect
from collections.abc import Sequence


class StopStrings:
    """A request's stop strings. It never changes, so all of its choices share one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._sorted = sorted(stops)
        self._first_characters = {stop[0] for stop in stops}
        groups: dict[str, list[str]] = {}
        for stop in stops:  # Each group keeps the caller's order, which breaks ties.
            groups.setdefault(stop[-1], []).append(stop)
        self._by_last_character = {last: tuple(group) for last, group in groups.items()}

    def __len__(self) -> int:
        return len(self._sorted)

    def find(self, text: str, num_searched: int) -> tuple[str, int] | None:
        """The stop that ends first after `num_searched` characters, and where it ends."""
        for end, character in enumerate(text[num_searched:], num_searched + 1):
            candidates = self._by_last_character.get(character)
            if candidates and text.endswith(candidates, 0, end):
                return next(stop for stop in candidates if text.endswith(stop, 0, end)), end
        return None

    def num_settled(self, text: str) -> int:
        """How many leading characters no later text can make part of a stop."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                rest = text[start:]
                index = bisect.bisect_right(self._sorted, rest)
                if index < len(self._sorted) and self._sorted[index].startswith(rest):
                    return start
        return len(text)
