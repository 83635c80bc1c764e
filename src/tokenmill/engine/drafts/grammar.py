"""Drafts what follows from a constraint: forced text, and the likely way where it leaves few."""

from collections.abc import Mapping

from tokenmill.engine.batch import Batch
from tokenmill.engine.drafts.drafter import Drafter
from tokenmill.engine.request import Matcher
from tokenmill.engine.scout import Scout
from tokenmill.engine.sequence import Sequence

_LEAST_CHANCE = 0.2  # A row that is kept saves more than half a step, and costs about a tenth.
_LEARNING_RATE = 0.15
_GAIN_OF_A_MODEL = 1.5  # In tokens. A draft that promises less is left to a model that can draft.


class GrammarDrafter(Drafter):
    def __init__(self, free_rows: int, precedes_a_model: bool) -> None:
        self._free_rows = free_rows
        self._least_gain = _GAIN_OF_A_MODEL * precedes_a_model
        self._followers: dict[Sequence, _Follower] = {}

    def propose(self, limits: Mapping[Sequence, int], batch: Batch) -> dict[Sequence, list[int]]:
        """A drafted row must be likelier to pay as the step comes nearer to being full."""
        least_chance = max(_LEAST_CHANCE, batch.num_rows / self._free_rows)
        drafts, num_rows = {}, self._free_rows - batch.num_rows
        for index, (sequence, limit) in enumerate(limits.items()):
            matcher, scout = sequence.request.prepared.matcher, sequence.scout
            if matcher is None or scout is None or not num_rows:
                continue
            most = min(limit, -(-num_rows // (len(limits) - index)))
            try:
                if sequence not in self._followers:
                    self._followers[sequence] = _Follower(sequence, matcher, scout)
                draft, gain = self._followers[sequence].propose(most, least_chance)
            except MemoryError:  # No answer needs a draft.
                self.forget(sequence)
                continue
            if gain >= min(self._least_gain, most / 2):
                drafts[sequence] = draft
                num_rows -= len(draft)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._followers.pop(sequence, None)


class _Follower:
    """Learns how often each kind of guess is right in one reply, also from those without a row."""

    def __init__(self, sequence: Sequence, matcher: Matcher, scout: Scout) -> None:
        prompt = sequence.request.prepared.prompt.token_ids
        self._choice, self._scout, self._guesser = sequence.choice, scout, matcher.guesser(prompt)
        self._num_read = len(prompt)
        self._guesses: list[tuple[int, str]] = []  # For the tokens after those that it has read.
        self._chances: dict[str, float] = {}

    def propose(self, limit: int, least_chance: float) -> tuple[list[int], float]:
        """A draft, and how many of its tokens are expected to be kept."""
        self._read()
        draft: list[int] = []
        reach, gain = 1.0, 0.0
        while len(draft) < limit and (mask := self._scout.mask_after(draft)):
            with self._scout.paying():
                guess = self._guesser.guess(draft, mask)
            if guess is None:
                break
            token, kind, usual_chance = guess
            self._guesses.append((token, kind))
            reach *= self._chances.setdefault(kind, usual_chance)
            if reach < least_chance:
                break
            draft.append(token)
            gain += reach
        return draft, gain

    def _read(self) -> None:
        new = self._choice.tokens[self._num_read :]
        for (guess, kind), token in zip(self._guesses, new, strict=False):
            self._chances[kind] += _LEARNING_RATE * ((guess == token) - self._chances[kind])
            if guess != token:
                break
        self._guesser.extend(new)
        self._num_read += len(new)
        self._guesses = []
