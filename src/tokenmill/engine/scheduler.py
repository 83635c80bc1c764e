"""Decides which positions each step computes. No decision here can change an answer.

A step gives a row to every decoding sequence, then rows to prompts, then any rows that are still
free to drafts. When the pool runs out, the last in rank gives its blocks back and waits. The
first in rank is never preempted, and any sequence fits the pool alone, so every request ends.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.choice import Choice
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.drafts.ngram import Drafter
from tokenmill.engine.pacer import Pacer
from tokenmill.engine.records import Counters
from tokenmill.engine.request import Request
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step import Chunk, Runner

_LEAST_DRAFT_CHANCE = 0.45  # Even a free row costs its attention, logits and draw.

_rank = attrgetter("rank")


@dataclass(slots=True)
class Batch:
    """A step's chunks, still without draws, and the sequence of each."""

    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    num_rows: int = 0
    num_decoding: int = 0  # These come first.


class Scheduler:
    def __init__(self, runner: Runner, config: EngineConfig, pacer: Pacer, counters: Counters):
        self.pool = BlockPool(runner.num_blocks, counters)
        self.running: list[Sequence] = []  # Both by rank.
        self.waiting: list[Sequence] = []

        self._config = config
        self._pacer = pacer
        self._counters = counters
        self._block_size = runner.block_size
        self._max_rows = runner.max_rows
        self._free_rows = min(runner.free_rows, runner.max_rows)
        self._num_seats = min(config.max_num_seqs, runner.max_rows)  # A row for each, always.
        self._refused: Sequence | None = None  # It will not fit until something is released.

    def queue_choices(self, request: Request) -> None:
        """Queues as many of the unstarted choices as can run together, behind one prefill."""
        num_seats = min(request.num_unstarted, self._num_seats)
        insort(self.waiting, self._new_sequence(request, num_seats), key=_rank)

    def fork(self, parent: Sequence) -> list[Sequence]:
        """Seats the siblings of a sequence whose prefill is done. Returns it and them."""
        siblings, parent.siblings, parent.num_seats = parent.siblings, [], 1
        for sibling in siblings:
            sibling.fork_from(parent)
            insort(self.running, sibling, key=_rank)
        self._counters.forks += len(siblings)
        return [parent, *siblings]

    def sequences_of(self, request: Request) -> list[Sequence]:
        first, beyond = ((request.prepared.priority, key) for key in (request.key, request.key + 1))
        found = []
        for queue in (self.running, self.waiting):
            start, end = (bisect_left(queue, rank, key=_rank) for rank in (first, beyond))
            found += queue[start:end]
        return found

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence.blocks else self.waiting
        removed = queue.pop(bisect_left(queue, sequence.rank, key=_rank))
        assert removed is sequence
        self._publish(sequence, sequence.num_computed)
        sequence.release()
        self._refused = None

    def schedule(self) -> Batch:
        """Drafts are appended to their sequences' tokens; whoever runs the batch removes them."""
        batch = Batch()
        self._add_decoding(batch)
        if self.waiting or len(self.running) > batch.num_decoding:
            self._add_prefills(batch)
        if self._config.max_draft_tokens and 0 < batch.num_rows < self._free_rows:
            self._add_drafts(batch)
        return batch

    def _new_sequence(self, request: Request, num_seats: int = 1) -> Sequence:
        choice = Choice(request, request.num_started)
        request.num_started += 1
        sequence = Sequence(choice, self.pool, self._block_size, num_seats)
        if self._config.max_draft_tokens and request.prepared.matcher is None:
            sequence.drafter = Drafter(choice.tokens, self._config.min_draft_match)
        return sequence

    def _add_decoding(self, batch: Batch) -> None:
        for sequence in self.running:  # Preemption shortens the list, from beyond this point.
            if not sequence.decoding or sequence.choice.awaits_mask:
                continue
            if sequence.can_write_next() or self._make_room(sequence, batch):
                self._add_chunk(batch, sequence, 1)
                if not sequence.num_computed % self._block_size:
                    self._publish(sequence, sequence.num_computed)
        batch.num_decoding = batch.num_rows

    def _make_room(self, sequence: Sequence, batch: Batch) -> bool:
        """Finds a block for its next position. False if it was itself the one to give way."""
        while not self.pool.num_available:
            victim = self.running[-1]
            self.remove(victim)
            insort(self.waiting, victim, key=_rank)
            self._counters.preemptions += 1
            if victim is sequence:
                return False
            if sequence.can_write_next():  # The victim was the last to share its block.
                return True
        sequence.take_next_block(batch.copies)
        return True

    def _add_prefills(self, batch: Batch) -> None:
        """One prompt after another, so each finds the blocks that it shares with those before."""
        unfinished = [sequence for sequence in reversed(self.running) if not sequence.decoding]
        if not unfinished and (not self.waiting or self.waiting[0] is self._refused):
            return
        pacer = self._pacer
        seconds = pacer.prefill_seconds(batch.chunks)
        least_end = batch.num_rows + pacer.least_rows(batch.num_decoding)
        while batch.num_rows < self._max_rows and (sequence := self._next_prefill(unfinished)):
            start = sequence.num_computed
            num_affordable = max(pacer.rows_within(start, seconds), least_end - batch.num_rows, 1)
            num_rows = min(
                len(sequence.tokens) - start, num_affordable, self._max_rows - batch.num_rows
            )
            self._add_chunk(batch, sequence, num_rows)
            self._publish(sequence, start + num_rows)  # Later chunks of this step may read them.
            if start + num_rows == len(sequence.tokens):
                for _ in range(sequence.num_seats - 1):
                    sequence.siblings.append(self._new_sequence(sequence.request))
            seconds -= pacer.seconds(start, num_rows)
            if num_rows == num_affordable:
                break

    def _next_prefill(self, unfinished: list[Sequence]) -> Sequence | None:
        """The first in rank among the prompts under way (last first) and those that can start."""
        if self.waiting and not (unfinished and unfinished[-1].rank < self.waiting[0].rank):
            first = self.waiting[0]
            if first is not self._refused and self._admit(first):
                insort(self.running, self.waiting.pop(0), key=_rank)
                return first
            self._refused = first
        return unfinished.pop() if unfinished else None

    def _admit(self, sequence: Sequence) -> bool:
        """Gives it the blocks for all its tokens, if that leaves a spare one for every seat."""
        num_seats = sequence.num_seats + sum(each.num_seats for each in self.running)
        if num_seats > self._num_seats:
            return False
        prefix = sequence.find_prefix(self._num_readable(sequence))
        num_needed = sequence.num_blocks_lacking(len(sequence.tokens))
        num_needed -= sum(1 for block in prefix if self.pool.holders[block])
        if self.running and num_needed + num_seats > self.pool.num_available:
            return False
        sequence.start_from(prefix)
        sequence.grow(len(sequence.tokens))
        return True

    def _num_readable(self, sequence: Sequence) -> int:
        """How many positions may come from the cache: none whose logits are still needed."""
        request = sequence.request
        if not (self._config.enable_prefix_caching and request.prepared.reads_cache):
            return 0
        if request.prepared.prompt_scoring is not None and not request.prompt_done:
            return len(request.prompt_scores)
        return len(sequence.tokens) - 1

    def _add_chunk(self, batch: Batch, sequence: Sequence, num_rows: int) -> None:
        start, end = sequence.num_computed, sequence.num_computed + num_rows
        num_prompt_tokens = len(sequence.request.prepared.prompt_token_ids)
        batch.sequences.append(sequence)
        batch.chunks.append(Chunk(sequence.tokens, num_prompt_tokens, start, end, sequence.blocks))
        batch.num_rows += num_rows

    def _publish(self, sequence: Sequence, num_positions: int) -> None:
        if self._config.enable_prefix_caching:
            num_new = sequence.publish(num_positions)
            if num_new and not sequence.request.prompt_done:
                sequence.request.num_cache_creation_tokens += num_new * self._block_size

    def _add_drafts(self, batch: Batch) -> None:
        """A drafted row must be likelier to pay as the step comes nearer to being full."""
        least_chance = max(_LEAST_DRAFT_CHANCE, batch.num_rows / self._free_rows)
        for index in range(batch.num_decoding):
            sequence = batch.sequences[index]
            if sequence.drafter is None or not sequence.drafter.is_due():
                continue
            fair_share = -(-(self._free_rows - batch.num_rows) // (batch.num_decoding - index))
            num_wanted = sequence.request.prepared.max_tokens - sequence.choice.num_generated - 1
            limit = min(self._config.max_draft_tokens, fair_share, num_wanted)
            draft = sequence.drafter.propose(limit, least_chance)
            end = len(sequence.tokens) + len(draft)
            if draft and sequence.num_blocks_lacking(end) <= self.pool.num_available:
                sequence.grow(end)
                sequence.tokens += draft
                batch.chunks[index].end = end
                batch.num_rows += len(draft)
                self._counters.drafts += 1
                self._counters.draft_tokens += len(draft)
