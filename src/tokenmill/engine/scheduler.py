"""Decides which positions each step computes. No decision here can change an answer.

A step gives rows to decoding sequences, then to prefill, and any that are still free to drafts.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from operator import attrgetter

from tokenmill.engine.admission import Admission
from tokenmill.engine.batch import Batch
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.cache.tier import BlockStore
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.drafts.drafter import Drafter
from tokenmill.engine.encodings import Encodings
from tokenmill.engine.masker import Masker
from tokenmill.engine.pacer import Pacer, TimeBudget
from tokenmill.engine.prefill import PrefillPlanner
from tokenmill.engine.queue import FairQueue
from tokenmill.engine.records import Counters
from tokenmill.engine.request import Request
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step import Runner
from tokenmill.engine.texts import TextPlanner

_SEARCH_INTERVAL = 8  # Steps between searches while a prompt waits to pass a blocked one.


class Scheduler:
    def __init__(
        self,
        runner: Runner,
        config: EngineConfig,
        pacer: Pacer,
        masker: Masker,
        counters: Counters,
        make_drafters: Callable[[CacheManager], list[Drafter]],
        store: BlockStore | None,
    ):
        self.cache = CacheManager(runner, config.enable_prefix_caching, counters, store)
        self.encodings = Encodings(config, counters, store)
        self.queue = FairQueue(min(config.max_num_seqs, runner.max_rows))  # A row for each slot.
        self._admission = Admission(self.queue, self.cache, counters)
        self._texts = None if runner.cache_groups else TextPlanner(self.queue, self.encodings)
        self._config = config
        self._pacer = pacer
        self._masker = masker
        self._counters = counters
        self._free_rows = min(runner.free_rows, runner.max_rows)
        # Each is asked about the sequences that those before it left.
        self.drafters = make_drafters(self.cache)
        self._was_overtaken = False  # In the latest step with prefill.
        self._next_search = math.inf  # The step in which to look at the queue even without news.

    def queue_next_choice(self, request: Request) -> None:
        """Its later choices fork from this one's prefill, as far as there are slots."""
        sequence = Sequence(request, self.cache)
        try:
            self.queue.add(sequence)
        except MemoryError:
            request.num_started -= 1  # Otherwise nothing would ever end this choice.
            raise
        self._admission.has_news = True

    def remove(self, sequence: Sequence) -> None:
        if sequence.running:
            self._admission.stop(sequence)
        self.queue.remove(sequence)
        for drafter in self.drafters:
            drafter.forget(sequence)
        self._admission.has_news = True

    def end_chunk(self, sequence: Sequence) -> None:
        """Gives back the blocks that it needed only for the chunk that has just run."""
        lease, start = sequence.lease, sequence.num_computed
        if not self.cache.end_chunk(lease, start):
            return
        end = len(sequence.choice.tokens)
        if not sequence.decoding:  # What a window has shed is the room for the rest of its prompt.
            self.cache.reserve(lease, start, end, [])
        self._admission.note_free_blocks()

    def restore(self, batch: Batch) -> None:
        """Reads the batch's stored blocks. If one is lost, its prefill waits for a later step."""
        pairs = batch.restores.items()
        failed = [each for each, restores in pairs if not self.cache.restore(each.lease, restores)]
        batch.restores.clear()
        if failed:
            self._undo_from(failed[0], batch)

    def give_up_restores(self, batch: Batch) -> None:
        """For a step that ran out of memory before they were all read."""
        for sequence, restores in batch.restores.items():
            self.cache.give_up_restores(sequence.lease, restores)
        if batch.restores:
            self._undo_from(next(iter(batch.restores)), batch)

    def _undo_from(self, first: Sequence, batch: Batch) -> None:
        """The prefills after it go too, since they may read its blocks."""
        sequences = list(batch.chunks)
        self.undo(sequences[sequences.index(first) :], batch)

    def reset_prefix_cache(self) -> None:
        for pool in filter(None, [self.cache.pool, *(each.pool for each in self.drafters)]):
            pool.forget_prefixes()
        self.encodings.forget()

    def undo(self, sequences: list[Sequence], batch: Batch) -> None:
        """Preempts sequences whose chunks did not run, and retracts what those had published."""
        for sequence in sequences:
            self.cache.retract(sequence.lease, sequence.num_computed)
        for sequence in sequences:
            for sibling in batch.siblings.pop(sequence, ()):
                self.remove(sibling)
                sequence.request.num_started -= 1
            self._admission.preempt(sequence, batch)

    def schedule(self, seconds_spent: float) -> Batch:
        """Drafts are appended to their sequences' tokens; whoever runs the batch removes them."""
        batch = Batch()
        if self._texts is not None:
            self._texts.plan(batch, self._pacer.idle_budget(self._pacer.least_rows))
            batch.is_paced = batch.num_rows >= self._pacer.least_rows
            return batch
        ready = [s for s in self.queue.running if s.decoding and not s.choice.awaits_mask]
        num_unpaced = len(ready)
        if len(ready) > self._pacer.least_rows and len(self.queue.calls) > 1:
            ready, num_unpaced = self._pace_wide_calls(ready, seconds_spent, batch)
        self._add_decodes(ready, batch)
        if self._admission.has_news or self._counters.steps >= self._next_search:
            self._add_prefills(batch, num_unpaced, seconds_spent)
        if self.drafters and batch.num_rows < self._free_rows:
            self._add_drafts(batch)
        for drafter in self.drafters:
            drafter.note_step(batch)
        return batch

    def _pace_wide_calls(
        self, ready: list[Sequence], seconds_spent: float, batch: Batch
    ) -> tuple[list[Sequence], int]:
        """Beside a narrow call that is at least as urgent, wide ones get only the rows that fit.

        Returns the sequences to decode, and how many of them are certain of a row in every step.
        """
        calls = [list(group) for _, group in itertools.groupby(ready, attrgetter("call_id"))]
        part_size = self.queue.part_size
        narrow_priority = min(
            (call[0].call_id[0] for call in calls if len(call) <= part_size), default=math.inf
        )
        paced: list[Sequence] = []
        unpaced: list[Sequence] = []
        for call in calls:
            is_paced = len(call) > part_size and call[0].call_id[0] >= narrow_priority
            (paced if is_paced else unpaced).extend(call)
        if not paced:
            return ready, len(ready)
        share = 0.5 if self._admission.has_news else 1.0  # The rest is for prefill.
        budget = self._pacer.busy_budget(seconds_spent, self._pacer.least_rows // 2, share)
        _spend_on_decodes(budget, unpaced)
        chosen = set(unpaced)
        for sequence in sorted(paced, key=_urgency):
            start, sampling = sequence.num_computed, sequence.request.prepared.sampling
            if not budget.rows_for(start, 1, sampling):
                break
            budget.spend(start, 1, sampling)
            chosen.add(sequence)
        batch.is_paced = True
        return [sequence for sequence in ready if sequence in chosen], len(unpaced)

    def _add_decodes(self, ready: list[Sequence], batch: Batch) -> None:
        for sequence in ready:
            start = sequence.num_computed
            if start >= sequence.lease.num_writable:  # Once a block, or if it was just preempted.
                if not (sequence.running and self._admission.make_room(sequence, start + 1, batch)):
                    continue
                self.cache.commit(sequence.lease, start)
            batch.add(sequence, 1)

    def _add_prefills(self, batch: Batch, num_unpaced: int, seconds_spent: float) -> None:
        pacer = self._pacer
        # Even if the step overruns, prefill gets some rows, so a crowd cannot starve a newcomer.
        # If wide calls were paced, they have had half of those rows.
        least_rows = max(pacer.least_rows // (2 if batch.is_paced else 1), num_unpaced // 2)
        if any(sequence.decoding for sequence in self.queue.running):
            budget = pacer.busy_budget(seconds_spent, least_rows)
            _spend_on_decodes(budget, batch.chunks)
        else:
            budget = pacer.idle_budget(least_rows)
        step = self._counters.steps
        planner = PrefillPlanner(
            self.queue,
            self.cache,
            self._admission,
            self.encodings,
            batch,
            budget,
            step,
            not self._was_overtaken,
        )
        planner.plan()
        self._was_overtaken = bool(planner.overtakers)
        self._next_search = step + _SEARCH_INTERVAL if planner.has_held_back else math.inf
        # Without either, searching again would find the same.
        self._admission.has_news = bool(batch.pinned or batch.encoding)
        batch.is_paced |= bool(batch.pinned) and batch.num_rows >= pacer.least_rows

    def _add_drafts(self, batch: Batch) -> None:
        limits = {each: most for each in batch.chunks if (most := self._most_drafted(each)) > 0}
        for sequence in limits:
            if sequence.scout is None and sequence.request.prepared.matcher is not None:
                sequence.scout = self._masker.new_scout(sequence.choice)
        for drafter in self.drafters:
            if limits:
                for sequence, draft in drafter.propose(limits, batch).items():
                    if draft := sequence.scout.walk(draft) if sequence.scout else draft:
                        self._add_draft(sequence, draft, batch)
                        del limits[sequence]

    def _add_draft(self, sequence: Sequence, draft: list[int], batch: Batch) -> None:
        chunk = batch.chunks[sequence]
        end = chunk.end + len(draft)
        if self.cache.reserve_drafts(sequence.lease, chunk.start, end, batch.copies):
            self.cache.commit(sequence.lease, chunk.start)
            chunk.tokens += draft
            chunk.end = end
            batch.num_rows += len(draft)
            self._counters.drafts += 1
            self._counters.draft_tokens += len(draft)

    def _most_drafted(self, sequence: Sequence) -> int:
        prepared, choice = sequence.request.prepared, sequence.choice
        if not sequence.decoding:
            return 0
        if prepared.matcher is not None and (
            choice.mask is None or choice.mask_was_slow or self._shares_lexer(sequence)
        ):
            return 0
        num_wanted = prepared.max_tokens - choice.num_generated - 1
        return min(self._config.max_draft_tokens, num_wanted)

    def _shares_lexer(self, sequence: Sequence) -> bool:
        """Drafts would then reorder that lexer's masks, and one near its limit depends on that."""
        matcher = sequence.request.prepared.matcher
        return sum(each.request.prepared.matcher is matcher for each in self.queue.running) > 1


def _spend_on_decodes(budget: TimeBudget, sequences: Iterable[Sequence]) -> None:
    for sequence in sequences:
        budget.charge(sequence.num_computed, 1, sequence.request.prepared.sampling)


def _urgency(sequence: Sequence) -> tuple[int, float | None]:
    """The most urgent first, and among equals the one that has waited longest."""
    return sequence.call_id[0], sequence.choice.last_token_time
