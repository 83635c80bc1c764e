"""Guesses a sequence's next tokens from where its latest ones occurred before."""

import contextlib
from collections.abc import Mapping

from tokenmill.engine.batch import Batch
from tokenmill.engine.drafts.drafter import Drafter
from tokenmill.engine.sequence import Sequence

_LEAST_CHANCE = 0.45  # Even a free row costs its attention, logits and draw.
_WINDOW = 32_768  # Tokens searched. The scan is C code, far cheaper than attention over them.
_LONGER_MATCHES = (6, 16)  # Where text repeats itself, a longer match picks the right place.
_LONGEST_PAUSE = 3  # Tokens between searches, once they keep finding nothing.
_FIRST_CHANCE = 0.4
_LEARNING_RATE = 0.2
_LENGTH_OF_A_HEAD = 3  # A shorter draft is less sure than those of a drafting head, and left to it.


class NgramDrafter(Drafter):
    def __init__(self, free_rows: int, min_match: int, precedes_a_head: bool = False) -> None:
        self._free_rows, self._min_match = free_rows, min_match
        self._least_length = _LENGTH_OF_A_HEAD * precedes_a_head
        self._lookups: dict[Sequence, PromptLookup] = {}

    def propose(self, limits: Mapping[Sequence, int], batch: Batch) -> dict[Sequence, list[int]]:
        """A drafted row must be likelier to pay as the step comes nearer to being full."""
        least_chance = max(_LEAST_CHANCE, batch.num_rows / self._free_rows)
        drafts, num_rows = {}, self._free_rows - batch.num_rows
        for index, (sequence, limit) in enumerate(limits.items()):
            if (lookup := self._lookups.get(sequence)) is None:
                lookup = PromptLookup(sequence.choice.tokens, self._min_match)
                self._lookups[sequence] = lookup
            if num_rows and lookup.is_due():
                most = min(limit, -(-num_rows // (len(limits) - index)))
                with contextlib.suppress(MemoryError):  # No answer needs a draft.
                    draft = lookup.propose(most, least_chance)
                    if len(draft) >= min(self._least_length, most):
                        drafts[sequence] = draft
                        num_rows -= len(draft)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)


class PromptLookup:
    """Follows one earlier passage for as long as the output repeats it.

    Every guess is scored, whether or not it was worth a row. So drafting stops when guesses miss,
    and starts again when they hit, without spending a row to find out.
    """

    def __init__(self, tokens: list[int], min_match: int) -> None:
        self._tokens = tokens  # The sequence's own list, which only grows between calls.
        self._min_match = min_match
        self._text = ""  # The tokens as characters: `str.rfind` is fast and needs no index.
        self._source: int | None = None  # tokens[source] is the guess for tokens[num_scored].
        self._num_scored = 0
        self._num_empty_searches = 0  # In a row.
        self._next_search = 0  # The number of tokens at which to search again.
        self._chance = _FIRST_CHANCE  # Of a guess being right, from the latest guesses.

    def is_due(self) -> bool:
        return len(self._tokens) >= self._next_search

    def propose(self, limit: int, least_chance: float) -> list[int]:
        """Up to `limit` tokens, each with at least `least_chance` of being reached and right."""
        self._score_guesses()
        if self._source is None:
            self._source = self._find_source()
        if self._source is None:
            self._num_empty_searches += 1
            pause = min(self._num_empty_searches // 4, _LONGEST_PAUSE)
            self._next_search = len(self._tokens) + 1 + pause
            return []
        self._num_empty_searches = 0
        tokens, source = self._tokens, self._source
        period = len(tokens) - source  # A passage that reaches the sequence's end repeats.
        draft: list[int] = []
        chance = self._chance
        while len(draft) < limit and chance >= least_chance:
            draft.append(tokens[source + len(draft) % period])
            chance *= self._chance
        return draft

    def _score_guesses(self) -> None:
        tokens = self._tokens
        while self._source is not None and self._num_scored < len(tokens):
            hit = tokens[self._source] == tokens[self._num_scored]
            self._chance += _LEARNING_RATE * (hit - self._chance)
            self._source = self._source + 1 if hit else None
            self._num_scored += 1
        self._num_scored = len(tokens)

    def _find_source(self) -> int | None:
        """What follows the latest of the longest earlier matches of the sequence's end."""
        text = self._text = self._text + "".join(map(chr, self._tokens[len(self._text) :]))
        earliest = max(0, len(text) - _WINDOW)
        source = None
        for length in (self._min_match, *_LONGER_MATCHES):
            if length < self._min_match:
                continue
            start = text.rfind(text[-length:], earliest, source or len(text) - 1)
            if start < 0:
                break
            source = start + length
        return source
