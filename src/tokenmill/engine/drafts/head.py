"""Guesses a sequence's next tokens with its model's drafting head.

The head starts from the hidden state of the sequence's last computed position, which the step that
drew there has kept. All else that it needs is in the model's own blocks, and so is cached, forked
and preempted with them.

Costs are in steps of the model for one row. A guess is made, and then given a row, only while it
is likely to save more than it costs.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tokenmill.engine.batch import Batch
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.drafts.drafter import Drafter
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step import NOT_FINITE, Chunk, Draw, Drawn, HeadFacts, Step

_ROW_COST = 0.5  # Of all the free rows together, at 8 bits a weight: they are not quite free.
_ALLOWANCE = 0.02  # The share of all work that may go to finding out whether guesses pay again.
_CONFIDENCE_LEVELS = 5
_LEARNING_RATE = 0.05
_FIRST_CHANCE = 0.75
# Tokenizers number their tokens roughly by frequency, language by language. So a head scores the
# first ids, and beyond them the neighbours of those that the sequence has used.
_COMMON_IDS, _PAGE_IDS = 32768, 256
# The end of a prompt that is covered with exact states: for each token wanted, and at most.
_COVER_PER_TOKEN, _MOST_COVER = 16, 2048


class Head(NamedTuple):
    facts: HeadFacts
    run: Callable[[Step], list[Drawn]]  # Over the model's blocks. It writes only to its own layer.
    max_model_len: int  # Longer sequences get no guesses.


class _Guess(NamedTuple):
    token: int
    kind: tuple[bool, int]  # Whether it was sampled, and the head's confidence in it.


class _Kept(NamedTuple):
    end: int
    states: bytearray  # Of the last positions before `end`.


class _Follower:
    """The head's view of one sequence."""

    def __init__(self, sequence: Sequence, vocab_size: int) -> None:
        self.choice, self._vocab_size = sequence.choice, vocab_size
        self.sampling = dataclasses.replace(
            sequence.request.prepared.sampling,
            num_logprobs=0,
            logprob_token_ids=None,
            logprobs_mode="raw_logprobs",
        )
        self.is_sampled = self.sampling.temperature > 0
        self.num_known = 0  # Tokens before the guesses.
        self.guesses: list[_Guess] = []  # With any last one that got no row.
        self.draft: list[int] = []
        self.reach = 1.0  # The chance that the whole draft is right.
        self.num_expected = 1.0  # The tokens that its step should give.
        self.spent = 0.0  # On the draft's guesses and rows.
        self.hidden = b""
        self.vocabulary: list[int] = []  # As in `Chunk`.
        self.vocabulary_share = 1.0
        self._pages = set(range(-(-min(_COMMON_IDS, vocab_size) // _PAGE_IDS)))

    def catch_up(self) -> None:
        tokens, num_pages = self.choice.tokens, len(self._pages)
        self._pages.update(token // _PAGE_IDS for token in tokens[self.num_known :])
        self.num_known, self.guesses, self.draft, self.reach = len(tokens), [], [], 1.0
        self.num_expected, self.spent = 1.0, 0.0
        if len(self._pages) > num_pages or not self.vocabulary:
            edges = sorted(self._pages ^ {page + 1 for page in self._pages})
            self.vocabulary = [min(edge * _PAGE_IDS, self._vocab_size) for edge in edges]
            self.vocabulary_share = min(len(self._pages) * _PAGE_IDS / self._vocab_size, 1)


class HeadDrafter(Drafter):
    def __init__(self, head: Head, cache: CacheManager, free_rows: int, vocab_size: int) -> None:
        """`cache` is the model's own."""
        self._head, self._run, self._longest = head
        self._cache, self._free_rows, self._vocab_size = cache, free_rows, vocab_size
        self._row_cost = _ROW_COST / free_rows * head.facts.weights_per_byte + head.facts.row_cost
        self._followers: dict[Sequence, _Follower] = {}
        self._kept: dict[Sequence, _Kept] = {}  # By the latest step.
        self._credit = 0.0
        # The share of guesses that were right: of each kind, and of all kinds together.
        self._chances: dict[tuple[bool, int], float] = {}
        self._usual: dict[bool, float] = defaultdict(lambda: _FIRST_CHANCE)

    def forget(self, sequence: Sequence) -> None:
        self._followers.pop(sequence, None)
        self._kept.pop(sequence, None)

    def note_step(self, batch: Batch) -> None:
        self._credit = min(self._credit + _ALLOWANCE, 1)
        self._kept = {}
        is_crowd = len(batch.chunks) >= self._free_rows
        for sequence, chunk in batch.chunks.items():
            if not sequence.decoding:
                chunk.skims = is_crowd or self._is_far_from_guesses(sequence, chunk)
            if not is_crowd and chunk.end == len(chunk.tokens):
                self._keep_states(sequence, chunk, batch)

    def propose(self, limits: Mapping[Sequence, int], batch: Batch) -> dict[Sequence, list[int]]:
        share = (self._free_rows - batch.num_rows) // len(limits)
        # Copies wait for the step. Until then, a block may lack its contents or hold another's.
        if not share or batch.copies:
            return {}
        try:
            active = {each: min(most, share) for each, most in limits.items() if self._follow(each)}
            followers = {each: self._followers[each] for each in active}
            while active and self._is_worth_a_guess([followers[each] for each in active], batch):
                gained = self._guess(list(active), batch)
                active = {s: active[s] for s in gained if len(followers[s].draft) < active[s]}
        except MemoryError:  # No answer needs a draft.
            for sequence in limits:
                self.forget(sequence)
            return {}
        return {sequence: follower.draft for sequence, follower in followers.items()}

    def _is_far_from_guesses(self, sequence: Sequence, chunk: Chunk) -> bool:
        num_wanted = sequence.request.prepared.max_tokens - sequence.choice.num_generated - 1
        return len(chunk.tokens) - chunk.end >= min(_COVER_PER_TOKEN * num_wanted, _MOST_COVER)

    def _keep_states(self, sequence: Sequence, chunk: Chunk, batch: Batch) -> None:
        num_rows = chunk.end - chunk.start if sequence.decoding else 1
        try:
            chunk.kept = bytearray(num_rows * self._head.hidden_bytes)
        except MemoryError:
            return
        for each in (sequence, *batch.siblings.get(sequence, ())):
            self._kept[each] = _Kept(chunk.end, chunk.kept)

    def _follow(self, sequence: Sequence) -> bool:
        """Whether the head can guess for it. It first learns from its earlier guesses."""
        if (kept := self._kept.get(sequence)) is None or sequence.num_computed >= self._longest:
            return False
        if (follower := self._followers.get(sequence)) is None:
            follower = self._followers[sequence] = _Follower(sequence, self._vocab_size)
        self._score(follower)
        follower.catch_up()
        size = self._head.hidden_bytes
        end = len(kept.states) - (kept.end - sequence.num_computed) * size
        follower.hidden = bytes(kept.states[end - size : end])
        return True

    def _score(self, follower: _Follower) -> None:
        drawn = follower.choice.tokens[follower.num_known :]
        for guess, token in zip(follower.guesses, drawn, strict=False):
            is_right, chance = guess.token == token, self._chance(guess.kind)
            self._chances[guess.kind] = chance + _LEARNING_RATE * (is_right - chance)
            usual = self._usual[follower.is_sampled]
            self._usual[follower.is_sampled] = usual + _LEARNING_RATE * (is_right - usual)
            if not is_right:
                break

    def _chance(self, kind: tuple[bool, int]) -> float:
        return self._chances.get(kind, 0.3 + 0.6 * kind[1] / (_CONFIDENCE_LEVELS - 1))

    def _token_cost(self, batch: Batch) -> float:
        """What a token costs without drafts. A batch shares the reading of the weights."""
        return (1 + (len(batch.chunks) - 1) * self._row_cost) / len(batch.chunks)

    def _guess_cost(self, follower: _Follower) -> float:
        return self._head.cost + follower.vocabulary_share * self._head.vocabulary_cost

    def _is_worth_a_guess(self, followers: list[_Follower], batch: Batch) -> bool:
        """If they are not worth their first, the allowance may pay for it."""
        cost = max(map(self._guess_cost, followers))
        gains = (self._gain(each, self._usual[each.is_sampled], batch) for each in followers)
        if sum(max(gain, 0) for gain in gains) > cost:
            return True
        if any(each.guesses for each in followers) or self._credit < min(cost, 1):
            return False
        self._credit -= cost
        return True

    def _gain(self, follower: _Follower, chance: float, batch: Batch) -> float:
        """Of a row for one more guess. The better the draft so far, the cheaper a token is."""
        saved = (self._token_cost(batch) + follower.spent) / follower.num_expected
        return follower.reach * chance * saved - self._row_cost

    def _guess(self, sequences: list[Sequence], batch: Batch) -> list[Sequence]:
        """Returns those whose drafts grew."""
        chunks = {each: chunk for each in sequences if (chunk := self._chunk(each, batch))}
        results = self._run(Step(list(chunks.values()))) if chunks else []
        gained = []
        for (sequence, chunk), drawn in zip(chunks.items(), results, strict=True):
            follower = self._followers[sequence]
            follower.hidden = bytes(chunk.kept or b"")
            if self._add(follower, drawn, batch):
                gained.append(sequence)
        return gained

    def _chunk(self, sequence: Sequence, batch: Batch) -> Chunk | None:
        follower, own, lease = self._followers[sequence], batch.chunks[sequence], sequence.lease
        tokens, position = own.tokens + follower.draft, own.start + len(follower.draft)
        scout, mask = sequence.scout, None
        if scout is not None and (mask := scout.mask_after(follower.draft)) is None:
            return None
        # The guess will need a row at the next position.
        if not self._cache.reserve(lease, own.start, position + 2, batch.copies):
            return None
        chunk = Chunk(tokens, own.num_prompt_tokens, position, position + 1, lease.tables)
        chunk.adapter, chunk.rope_shift = own.adapter, own.rope_shift
        if not self._head.has_layer:
            # It sees the computed positions, so it stands at the last, and is turned one further.
            chunk.start, chunk.end = own.start - 1, own.start
            chunk.rope_shift += 1
            del tokens[: position - chunk.start]
            # The index in the output, which picks the random number, stays the same.
            chunk.num_prompt_tokens = max(own.num_prompt_tokens - (position - chunk.start), 0)
        chunk.hidden, chunk.kept = follower.hidden, bytearray(self._head.hidden_bytes)
        chunk.vocabulary = follower.vocabulary
        # With the same seed, the head tends to draw the same token as the model.
        seed = sequence.choice.draw_after(own.start).seed
        chunk.draws = [Draw(chunk.start, follower.sampling, seed, mask=mask)]
        return chunk

    def _add(self, follower: _Follower, drawn: Drawn, batch: Batch) -> bool:
        """Whether the guess joins the draft. It is scored in either case."""
        if drawn.token == NOT_FINITE or drawn.logprob == -math.inf:  # Or nothing was left to draw.
            return False
        level = int(math.exp(min(drawn.logprob, 0)) * _CONFIDENCE_LEVELS)
        guess = _Guess(drawn.token, (follower.is_sampled, min(level, _CONFIDENCE_LEVELS - 1)))
        follower.guesses.append(guess)
        if self._gain(follower, self._chance(guess.kind), batch) <= 0:
            return False
        follower.reach *= self._chance(guess.kind)
        follower.num_expected += follower.reach
        follower.spent += self._row_cost + self._guess_cost(follower) / len(batch.chunks)
        follower.draft.append(guess.token)
        return True
