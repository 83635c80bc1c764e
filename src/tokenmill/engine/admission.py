"""Gives out slots and blocks, and takes them back.

There is one rule: a sequence that lacks a slot or blocks preempts those with a later standing.
So whatever is free can go to anyone who fits, and no request starves because of it. The first in
standing is never preempted, and any sequence fits the pool alone, so every request ends.
"""

from bisect import bisect_left

from tokenmill.engine.batch import Batch
from tokenmill.engine.cache.manager import CacheManager, Hit
from tokenmill.engine.queue import FairQueue, QueuedCall
from tokenmill.engine.records import Counters
from tokenmill.engine.sequence import Sequence


class Admission:
    def __init__(self, queue: FairQueue, cache: CacheManager, counters: Counters) -> None:
        self.has_news = False  # Whether anything was queued or released since the last search.
        self._was_short = False  # Whether a prompt has found too few blocks.
        self._queue = queue
        self._cache = cache
        self._counters = counters

    def note_free_blocks(self) -> None:
        self.has_news |= self._was_short
        self._was_short = False

    def has_slot_for(self, call: QueuedCall, batch: Batch) -> bool:
        return bool(self._queue.num_free_slots or self._behind(call, batch))

    def victims_for(self, call: QueuedCall, hit: Hit, batch: Batch) -> list[Sequence] | None:
        """Who must go for the call's first waiting sequence to start. None if it cannot."""
        end = len(call.waiting[0].choice.tokens)
        if self._has_room(hit, end, []):
            return []
        behind = self._behind(call, batch)
        if behind and self._has_room(hit, end, behind[:1]):
            return behind[:1]
        if len(behind) < 2 or not self._has_room(hit, end, behind):
            self._was_short = True
            return None
        count = bisect_left(
            range(len(behind)), True, 2, key=lambda count: self._has_room(hit, end, behind[:count])
        )
        return behind[:count]

    def admit(self, call: QueuedCall, hit: Hit, victims: list[Sequence], batch: Batch) -> Sequence:
        """Starts the call's first waiting sequence, with room for all its tokens."""
        sequence = call.prefilling = call.waiting[0]
        for victim in victims:
            self.preempt(victim, batch)
        self._queue.start(sequence)
        if restores := self._cache.resume(sequence.lease, hit):
            batch.restores[sequence] = restores
        sequence.num_computed = hit.num_positions
        self.make_room(sequence, len(sequence.choice.tokens), batch)
        return sequence

    def fork(self, call: QueuedCall, parent: Sequence, batch: Batch) -> bool:
        """Starts one more choice from a prefill that ends in this step, if there is room."""
        queue, cache = self._queue, self._cache
        # In the next step, each choice that shares a recurrent state will need one of its own.
        num_for_states = (len(batch.pinned) + 1) * cache.state_blocks
        if cache.num_available < (len(queue.running) + 1) * cache.growth + num_for_states:
            return False
        if not queue.num_free_slots:
            behind = self._behind(call, batch)
            if not behind:
                return False
            self.preempt(behind[0], batch)
        sibling = Sequence(parent.request, self._cache)
        queue.add(sibling)
        queue.start(sibling)
        self._cache.fork(parent.lease, sibling.lease)
        batch.siblings.setdefault(parent, []).append(sibling)
        batch.pinned.add(sibling)
        return True

    def make_room(self, sequence: Sequence, end: int, batch: Batch) -> bool:
        """Reserves its positions up to `end`. False if it must give way, or wait."""
        while not self._cache.reserve(sequence.lease, sequence.num_computed, end, batch.copies):
            order = [each for _, each in self._queue.last_first()]
            victim = next(each for each in order if each not in batch.pinned)
            if victim is sequence and order[0] is not sequence:
                return False  # Those that must give way to it have rows in this step. It waits.
            self.preempt(victim, batch)
            if victim is sequence:
                return False
        return True

    def preempt(self, sequence: Sequence, batch: Batch) -> None:
        batch.discard(sequence)
        self.stop(sequence)
        self._counters.preemptions += 1

    def stop(self, sequence: Sequence) -> None:
        """Its tokens stay, and what the prefix cache does not keep is computed again."""
        self._cache.commit(sequence.lease, sequence.num_computed)
        self._cache.release(sequence.lease)
        self._queue.stop(sequence)
        sequence.num_computed = 0
        self.has_news = True

    def _behind(self, call: QueuedCall, batch: Batch) -> list[Sequence]:
        """The running sequences that give way to the call, last first."""
        own = self._queue.standing(call)
        later = (each for standing, each in self._queue.last_first() if standing > own)
        return [each for each in later if each not in batch.pinned]

    def _has_room(self, hit: Hit, end: int, victims: list[Sequence]) -> bool:
        """A newcomer must leave a block for everyone to grow into, unless it would run alone."""
        num_others = len(self._queue.running) - len(victims)
        if num_others >= self._queue.num_slots:
            return False
        leaving = [victim.lease for victim in victims]
        num_spare = (num_others + 1) * self._cache.growth
        return not num_others or self._cache.num_left(hit, end, leaving) >= num_spare
