"""Guesses a sequence's next tokens with a smaller model, which has a cache of its own.

Costs are in steps of the large model. An account earns the steps that drafts saved, and a small
allowance on all other work. Drafting stops while it is empty, which bounds what misses can cost.

A recurrent state cannot take a wrong guess back. So guesses are read on a fork of the sequence,
which is dropped at once, and those that were right are read again with the next token.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tokenmill.engine.batch import Batch
from tokenmill.engine.cache.lease import Copies, Lease
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.drafts.drafter import Drafter
from tokenmill.engine.records import Counters
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step import NOT_FINITE, Chunk, Draw, Drawn, Runner, Step

_ALLOWANCE = 0.02
_FIRST_CREDIT, _MOST_CREDIT = 2.0, 24.0
_ROW_COST = 0.4  # Of all the free rows together: they are not quite free.
_CATCH_UP_ROWS = 128  # In one step, so that no stream waits long for a prompt to be read again.
_CONFIDENCE_LEVELS = 5
_LEARNING_RATE = 0.05


class DraftModel(NamedTuple):
    runner: Runner
    max_model_len: int
    cost: float  # Of one of its steps.


class _Guess(NamedTuple):
    token: int
    kind: tuple[bool, int]  # Whether it was sampled, and the small model's confidence in it.


class _Follower:
    """The small model's view of one sequence."""

    def __init__(self, sequence: Sequence, cache: CacheManager) -> None:
        request, prepared = sequence.request, sequence.request.prepared
        self.choice, self.scout = sequence.choice, sequence.scout
        self.keys = (request.key, prepared.cache_salt)
        self.lease = cache.new_lease(self.choice, *self.keys, preamble_ends=prepared.preamble_ends)
        self.fork: Lease | None = None  # Only while it guesses.
        self.sampling = dataclasses.replace(
            prepared.sampling, num_logprobs=0, logprob_token_ids=None, logprobs_mode="raw_logprobs"
        )
        self.num_computed = 0
        self.num_known = 0  # Tokens before the guesses.
        self.guesses: list[_Guess] = []
        self.reach = 1.0  # The chance that every guess is right.


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel, free_rows: int, caches_prefixes: bool) -> None:
        self.cache = CacheManager(model.runner, caches_prefixes, Counters())
        self.pool = self.cache.pool
        self._model = model
        self._free_rows = free_rows
        self._row_cost = _ROW_COST / free_rows
        self._followers: dict[Sequence, _Follower] = {}
        self._credit = _FIRST_CREDIT
        # The share of guesses that were right: of each kind, and of all kinds together.
        self._chances: dict[tuple[bool, int], float] = {}
        self._usual: dict[bool, float] = defaultdict(lambda: 0.6)

    def note_step(self, batch: Batch) -> None:
        self._earn(_ALLOWANCE * max(1, batch.num_rows / self._free_rows))

    def forget(self, sequence: Sequence) -> None:
        if (follower := self._followers.pop(sequence, None)) is not None:
            self._drop_fork(follower)
            self.cache.release(follower.lease)

    def propose(self, limits: Mapping[Sequence, int], batch: Batch) -> dict[Sequence, list[int]]:
        """A step is saved only when the whole batch gains a token."""
        batch_size, share = len(batch.chunks), (self._free_rows - batch.num_rows) // len(limits)
        if not share or 2 * batch_size > self._free_rows:
            return {}
        limits = {sequence: min(limit, share) for sequence, limit in limits.items()}
        for sequence in limits.keys() & self._followers.keys():
            follower = self._followers[sequence]
            if self.cache.state_blocks and follower.num_computed == len(follower.choice.tokens):
                self.forget(sequence)  # Its state is past the only position that it could draw at.
            else:
                self._score(follower, batch_size)
        try:
            active = {self._followers[s]: most for s, most in limits.items() if self._follow(s)}
            followers = list(active)
            while active and self._is_worth_a_step(active, batch_size):
                active = {each: active[each] for each in self._step(list(active))}
                active = {each: most for each, most in active.items() if len(each.guesses) < most}
        except MemoryError:  # No answer needs a draft.
            for sequence in limits:
                self.forget(sequence)
            return {}
        for follower in followers:
            self._drop_fork(follower)
        self._credit -= self._row_cost * sum(len(each.guesses) for each in followers)
        own = ((sequence, self._followers.get(sequence)) for sequence in limits)
        return {s: [guess.token for guess in each.guesses] for s, each in own if each}

    def _drop_fork(self, follower: _Follower) -> None:
        if follower.fork is not None:
            self.cache.release(follower.fork)
            follower.fork, follower.num_computed = None, follower.num_known

    def _earn(self, steps: float) -> None:
        self._credit = min(self._credit + steps, _MOST_CREDIT)

    def _score(self, follower: _Follower, batch_size: int) -> None:
        """Learns from the guesses, and takes back the positions that rest on a wrong one."""
        num_right = 0
        for guess, token in zip(
            follower.guesses, follower.choice.tokens[follower.num_known :], strict=False
        ):
            is_right, is_sampled = guess.token == token, guess.kind[0]
            chance = self._chance(guess.kind)
            self._chances[guess.kind] = chance + _LEARNING_RATE * (is_right - chance)
            self._usual[is_sampled] += _LEARNING_RATE * (is_right - self._usual[is_sampled])
            if not is_right:
                break
            num_right += 1
        self._earn(num_right / batch_size)
        known = len(follower.choice.tokens) - 1
        follower.num_computed = min(follower.num_computed, follower.num_known + num_right, known)
        follower.guesses, follower.reach = [], 1.0

    def _chance(self, kind: tuple[bool, int]) -> float:
        return self._chances.get(kind, 0.3 + 0.6 * kind[1] / (_CONFIDENCE_LEVELS - 1))

    def _follow(self, sequence: Sequence) -> bool:
        """Whether the small model can draft for it. It first reads what the cache lacks."""
        tokens = sequence.choice.tokens
        if (follower := self._followers.get(sequence)) is None:
            follower = _Follower(sequence, self.cache)
            hit = self.cache.lookup(follower.lease, len(tokens) - 1)
            if not self._can_afford(len(tokens), hit.num_positions):
                return False
            self.cache.resume(follower.lease, hit)
            self._followers[sequence], follower.num_computed = follower, hit.num_positions
        follower.num_known = len(tokens)
        return self._can_afford(len(tokens), follower.num_computed)

    def _can_afford(self, length: int, num_computed: int) -> bool:
        cost = self._model.cost * max(1, (length - num_computed) / self._free_rows)
        return length < self._model.max_model_len and cost < self._credit

    def _is_worth_a_step(self, active: Mapping[_Follower, int], batch_size: int) -> bool:
        if not any(each.guesses for each in active):  # The first guess also shows how they fare.
            return True
        gain = sum(each.reach * self._usual[each.sampling.temperature > 0] for each in active)
        return gain / batch_size > self._model.cost + self._row_cost * len(active)

    def _step(self, followers: list[_Follower]) -> list[_Follower]:
        """Returns those that gained a guess."""
        copies: Copies = []
        try:
            chunks = {each: chunk for each in followers if (chunk := self._chunk(each, copies))}
            if not chunks:
                return []
            results = iter(self._model.runner.run(Step(list(chunks.values()), copies)))
        except MemoryError:
            for follower in followers:  # Snapshots are published before they are computed.
                self.cache.retract(follower.lease, follower.num_computed)
            raise
        num_rows = sum(chunk.end - chunk.start for chunk in chunks.values())
        self._credit -= self._model.cost * max(1, num_rows / self._free_rows)
        gained = []
        for follower, chunk in chunks.items():
            follower.num_computed = chunk.end
            # Without a state, it may go back to the last known token and draw there again.
            certain = min(chunk.end, follower.num_known - (not self.cache.state_blocks))
            self.cache.commit(follower.lease, certain)
            self.cache.end_chunk(follower.fork or follower.lease, certain)
            if chunk.draws and self._keep(follower, next(results)):
                gained.append(follower)
        return gained

    def _chunk(self, follower: _Follower, copies: Copies) -> Chunk | None:
        guessed, mask = [guess.token for guess in follower.guesses], None
        if follower.scout and (mask := follower.scout.mask_after(guessed)) is None:
            return None
        if self.cache.state_blocks and follower.guesses and follower.fork is None:
            follower.fork = self.cache.new_lease(follower.choice, *follower.keys)
            self.cache.fork(follower.lease, follower.fork)
        choice, start = follower.choice, follower.num_computed
        lease = follower.fork or follower.lease
        tokens = choice.tokens + guessed
        end = min(len(tokens), start + min(_CATCH_UP_ROWS, self.cache.max_chunk_rows))
        if end > self._model.max_model_len or not self.cache.reserve(lease, start, end, copies):
            return None
        if end > lease.num_writable:  # A window has no more room.
            return None
        chunk = Chunk(tokens, len(choice.tokens) - choice.num_generated, start, end, lease.tables)
        if not follower.guesses:
            self.cache.snapshot(lease, start, end)
        chunk.state_from, chunk.saves = lease.state_from, lease.saves
        if end == len(tokens):  # With the same seed, the two models tend to draw the same token.
            seed = choice.draw_after(len(choice.tokens) - 1).seed
            chunk.draws = [Draw(end - 1, follower.sampling, seed, mask=mask)]
        return chunk

    def _keep(self, follower: _Follower, drawn: Drawn) -> bool:
        if drawn.token == NOT_FINITE:
            return False
        level = min(
            int(math.exp(min(drawn.logprob, 0)) * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1
        )
        guess = _Guess(drawn.token, (follower.sampling.temperature > 0, level))
        follower.reach *= self._chance(guess.kind)
        follower.guesses.append(guess)
        return True
