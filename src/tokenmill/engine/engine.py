"""The life of a request, from `add` to the one way out. A step is schedule, run, absorb."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable

from tokenmill.engine.batch import Batch
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.cache.tier import BlockStore
from tokenmill.engine.choice import Choice
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.drafts.drafter import Drafter
from tokenmill.engine.drafts.grammar import GrammarDrafter
from tokenmill.engine.drafts.head import Head, HeadDrafter
from tokenmill.engine.drafts.model import DraftModel, ModelDrafter
from tokenmill.engine.drafts.ngram import NgramDrafter
from tokenmill.engine.encodings import Encoding
from tokenmill.engine.failures import Failures, NotFiniteError, run_apart
from tokenmill.engine.masker import Masker
from tokenmill.engine.pacer import Pacer
from tokenmill.engine.records import Counters, Ledger, Stats
from tokenmill.engine.reporter import Reporter
from tokenmill.engine.request import ChoiceUpdate, Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.scout import MaskFunction
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step import NOT_FINITE, Chunk, Draw, Drawn, Runner, Step, pool_width
from tokenmill.exceptions import GenerationError
from tokenmill.outputs import FinishReason


class Engine:
    """Driven by one thread. Only `ledger`, `stats` and `block_states` may be called by others.

    If any other method raises, its state is unknown until `clear` is called.
    """

    def __init__(
        self,
        runner: Runner,
        config: EngineConfig,
        clock: Callable[[], float],
        compute_masks: MaskFunction,
        draft_model: DraftModel | None = None,
        store: BlockStore | None = None,
        head: Head | None = None,
    ) -> None:
        self._draft_model, self._store, self._head = draft_model, store, head
        self.counters = Counters()
        self.reporter = Reporter(self.counters)
        self._runner = runner
        self._config = config
        self._clock = clock
        self._failures = Failures()
        self._masker = Masker(compute_masks, clock, self._failures)
        self._pacer = Pacer(config, runner)
        self._width = pool_width(runner.cache_groups)
        self._keys = itertools.count()
        self._seeds = random.Random(config.seed)
        self.clear()

    def clear(self) -> None:
        """Starts again with no requests and an empty cache, whatever state it was left in."""
        # The store must not copy blocks that are about to be reused.
        if hasattr(self, "scheduler"):
            self.scheduler.cache.pool.digests.clear()
        self.scheduler: Scheduler = Scheduler(
            self._runner,
            self._config,
            self._pacer,
            self._masker,
            self.counters,
            self._drafters,
            self._store,
        )
        self.requests: dict[int, Request] = {}  # The one table of live requests, by our own key.
        self._updates: list[ChoiceUpdate] = []
        self._failures.clear()
        self.reporter.went_idle()

    def add(self, *requests: Request) -> None:
        """Queues the prompts of one call. Together they get one caller's share of the slots.

        One that there is no memory to queue ends at once, with an error in its updates.
        """
        for request in requests:
            request.key = next(self._keys)
            request.call_key = requests[0].key
            seed = request.prepared.seed
            request.seed = self._seeds.getrandbits(64) if seed is None else seed
            request.queued_time = self._clock()
            self.requests[request.key] = request
            try:
                self.scheduler.queue_next_choice(request)
            except MemoryError as cause:
                self._failures.out_of_memory(request, cause)
                self._end_unstarted(request, "error", self._failures.pop(request), self._clock())

    def abort(self, request: Request) -> None:
        """Ends its unfinished choices, started or not. Does nothing if it has ended."""
        self._end_early(request, None)

    def abort_labelled(self, labels: frozenset[str]) -> None:
        for request in [each for each in self.requests.values() if each.prepared.label in labels]:
            self.abort(request)

    def step(self, before_run: Callable[[], None] | None = None) -> None:
        """Computes one batch; there must be a request. `before_run` may call `take_updates`."""
        started = self._clock()
        batch = self.scheduler.schedule(self._masker.prepare(self.scheduler.queue.running))
        for sequence, chunk in batch.chunks.items():
            try:
                self._ask_for_draws(sequence, chunk, batch)
            except MemoryError as cause:  # The chunk still runs, since others may read its blocks.
                self._failures.out_of_memory(sequence.request, cause)
        if before_run is not None:
            before_run()
        if batch.chunks:  # It is empty if every sequence that had a mask was preempted.
            self._run(batch)
        if batch.encoding is not None:
            if before_run is not None and batch.chunks:
                before_run()
            self._encode(*batch.encoding, started)
        if batch.encoded is not None:
            self._absorb_encodings(batch.encoded, started)
        while self._failures:
            self._end_early(*self._failures.popitem())

    def take_updates(self) -> list[ChoiceUpdate]:
        updates, self._updates = self._updates, []
        return updates

    def reset_prefix_cache(self, keeps_store: bool = False) -> bool:
        """False if the store could not delete all its blocks."""
        self.scheduler.reset_prefix_cache()
        return keeps_store or self._store is None or self._store.forget()

    def ledger(self) -> Ledger:
        requests = list(self.requests.values())
        num_open = sum(request.prepared.n - request.num_ended for request in requests)
        num_held = max(self.scheduler.cache.pool.num_held, 0)
        return Ledger(len(requests), num_open, -(-num_held // self._width))

    def stats(self) -> Stats:
        pool, ledger = self.scheduler.cache.pool, self.ledger()
        num_running = min(len(self.scheduler.queue.running), ledger.sequences)
        num_unheld = pool.num_blocks // self._width - ledger.kv_blocks
        num_cached = min(len(pool.cached) // self._width, num_unheld)
        return Stats(
            running=num_running,
            waiting=ledger.sequences - num_running,
            held_blocks=ledger.kv_blocks,
            cached_blocks=num_cached,
            free_blocks=num_unheld - num_cached,
            counters=dataclasses.replace(self.counters),
        )

    def block_states(self) -> bytes:
        return self.scheduler.cache.pool.states(self._width)

    def _drafters(self, cache: CacheManager) -> list[Drafter]:
        """The cheapest first."""
        config, free_rows = self._config, min(self._runner.free_rows, self._runner.max_rows)
        ngrams = NgramDrafter(free_rows, config.min_draft_match, self._head is not None)
        drafters: list[Drafter] = [ngrams]
        if model := self._draft_model:
            drafters.append(ModelDrafter(model, free_rows, config.enable_prefix_caching))
        if self._head:
            drafters.append(HeadDrafter(self._head, cache, free_rows, self._runner.vocab_size))
        drafters.insert(0, GrammarDrafter(free_rows, precedes_a_model=len(drafters) > 1))
        return drafters if config.max_draft_tokens else []

    def _ask_for_draws(self, sequence: Sequence, chunk: Chunk, batch: Batch) -> None:
        request, choice = sequence.request, sequence.choice
        if sequence.decoding:
            choices = [choice]
            draws = chunk.draws = list(map(choice.draw_after, range(chunk.start, chunk.end)))
            if sequence.scout is not None:
                for draw, mask in zip(draws[1:], sequence.scout.masks, strict=False):
                    draw.mask = mask
                draws = draws[:1]
        else:
            choices = []
            if chunk.end == len(choice.tokens) and request.prepared.max_tokens:
                choices = [choice, *(each.choice for each in batch.siblings.get(sequence, ()))]
            draws = [each.draw_after(chunk.end - 1) for each in choices]
            chunk.draws = _vector_draws(request, chunk) + _scoring_draws(request, chunk) + draws
        if request.prepared.matcher is not None and choices:
            self._constrain(choices, draws)

    def _constrain(self, choices: list[Choice], draws: list[Draw]) -> None:
        """Choices that draw from one row are all at their start, so one mask serves them all."""
        if choices[0].awaits_mask:
            self._masker.compute(choices[:1])
        mask = choices[0].mask
        for choice, draw in zip(choices, draws, strict=True):
            draw.mask = mask
            # Without a mask the row still runs, since others may read its blocks.
            if mask is None and choice.finish_reason is None:
                choice.finish("error")

    def _run(self, batch: Batch) -> None:
        started, results = self._clock(), None
        # The retry comes after this block, which holds the failed call's memory.
        with contextlib.suppress(MemoryError):
            results = self._compute(batch)
        if results is None:
            self.scheduler.give_up_restores(batch)
            results, left_out = run_apart(self._runner, batch, self._failures)
            self.scheduler.undo(left_out, batch)
            batch.is_paced = False
        ended = self._clock()
        started += self._runner.neighbors.waited_seconds

        self.reporter.step_began(batch.num_rows, started, ended)
        offset = 0
        for sequence, chunk in batch.chunks.items():
            own = results[offset : offset + len(chunk.draws)]
            offset += len(own)
            if self._failures and sequence.request in self._failures:
                continue
            try:
                if sequence.decoding:
                    self._absorb_decode(sequence, own, ended)
                else:
                    if sequence.request.scheduled_time is None:
                        self._note_first_chunk(sequence.request, chunk, started)
                    family = [sequence, *batch.siblings.get(sequence, ())]
                    self._absorb_prefill(family, chunk, own, ended)
            except MemoryError as cause:
                self._failures.out_of_memory(sequence.request, cause)
        if batch.is_paced:
            self._pacer.measure(batch.chunks.values(), self._clock() - started)
        self.reporter.step_ended()

    def _compute(self, batch: Batch) -> list[Drawn]:
        """Copies, then restores, then chunks.

        A preemption may have freed either block of a copy, and a restore may have been given it.
        """
        copies = batch.copies
        if batch.restores:
            batch.is_paced = False  # The store's time says nothing about the model's.
            if copies:
                self._runner.run(Step([], copies))
            self.scheduler.restore(batch)
            copies = []
        return self._runner.run(Step(list(batch.chunks.values()), copies))

    def _encode(self, request: Request, encodings: list[Encoding], step_started: float) -> None:
        """Runs a tower piece by piece, for as long as one more piece would fit in the step."""
        is_busy = any(sequence.decoding for sequence in self.scheduler.queue.running)
        deadline = step_started + self._pacer.step_seconds(is_busy)
        started = now = self._clock()
        if request.prepared.wants_encodings and request.scheduled_time is None:
            request.scheduled_time = started
        try:
            for encoding in self.scheduler.encodings.to_advance(encodings):
                while not encoding.is_done:
                    self.scheduler.encodings.advance(encoding)
                    before, now = now, self._clock()
                    if now + (now - before) >= deadline:
                        return
        except MemoryError as cause:
            self._failures.out_of_memory(request, cause)
        finally:
            self.reporter.tower_ran(started, now)

    def _absorb_encodings(self, sequence: Sequence, now: float) -> None:
        request = sequence.request
        try:
            request.vectors.extend([bytes(each.output) for each in request.encodings.values()])
            request.prompt_done = True
            sequence.choice.finish("stop")
            self._advanced(sequence, 0, now)
        except MemoryError as cause:
            self._failures.out_of_memory(request, cause)

    def _absorb_decode(self, sequence: Sequence, results: list[Drawn], now: float) -> None:
        """A result counts if every drafted token before it equals what was drawn there.

        Under a constraint, it must also have been drawn under the mask that the choice now gets.
        """
        choice, num_known = sequence.choice, sequence.num_computed + 1
        draft = choice.tokens[num_known:]
        del choice.tokens[num_known:]
        num_accepted = 0
        while choice.finish_reason is None:
            drawn = results[num_accepted]
            if drawn.token == NOT_FINITE:
                self._failures[sequence.request] = NotFiniteError()
                return
            choice.accept(drawn)
            sequence.num_computed += 1
            if num_accepted == len(draft) or choice.tokens[-1] != draft[num_accepted]:
                break
            scout = None if choice.finish_reason else sequence.scout
            if scout is not None and not self._masker.confirm(choice, scout.masks[num_accepted]):
                break
            num_accepted += 1
        self.counters.accepted_draft_tokens += num_accepted
        self._advanced(sequence, len(choice.tokens) - num_known, now)

    def _note_first_chunk(self, request: Request, chunk: Chunk, started: float) -> None:
        """All that lies before it came from the cache."""
        request.scheduled_time, request.num_cached_tokens = started, chunk.start
        if self._config.enable_prefix_caching:
            self.counters.prefix_cache_queries += len(chunk.tokens)
            self.counters.prefix_cache_hits += chunk.start

    def _absorb_prefill(
        self, family: list[Sequence], chunk: Chunk, results: list[Drawn], now: float
    ) -> None:
        """`family` is the chunk's sequence and the siblings that fork from it."""
        parent, request = family[0], family[0].request
        if any(drawn.token == NOT_FINITE for drawn in results):
            self._failures[request] = NotFiniteError()
            return
        for sequence in family:
            sequence.num_computed = chunk.end
        if not request.prompt_done:  # Else a later choice, or a preempted one, computed it again.
            self._absorb_prompt(parent, chunk, results)
        if chunk.end == len(chunk.tokens):
            self._end_prefill(family, results, now)
        elif self.scheduler.cache.sheds_blocks:
            self.scheduler.end_chunk(parent)

    def _absorb_prompt(self, sequence: Sequence, chunk: Chunk, results: list[Drawn]) -> None:
        """Keeps the vectors or the scores of a part of the prompt."""
        request = sequence.request
        if request.prepared.pooled_positions is not None:
            request.vectors.extend([drawn.vector for drawn in results])
        else:
            num_scores = sum(draw.given is not None for draw in chunk.draws)
            request.prompt_scores.extend(results[:num_scores])
        self.reporter.prompt_advanced(chunk.end - chunk.start)
        if chunk.end == len(chunk.tokens):
            request.prompt_done = True
            self.counters.prompt_tokens += chunk.end
            if tier := self.scheduler.cache.tier:
                with contextlib.suppress(MemoryError):
                    tier.save(sequence.lease)

    def _end_prefill(self, family: list[Sequence], results: list[Drawn], now: float) -> None:
        """The last results are the next token of each sequence, if the request generates any."""
        parent, prepared = family[0], family[0].request.prepared
        self.counters.forks += len(family) - 1
        if parent.can_fork:
            self.scheduler.queue_next_choice(parent.request)
        for from_end, sequence in enumerate(family, -len(family)):
            choice = sequence.choice
            if not prepared.max_tokens:
                choice.finish("length" if prepared.pooled_positions is None else "stop")
            elif choice.finish_reason is None:
                choice.accept(results[from_end])
            sequence.decoding = True
            self._advanced(sequence, len(choice.tokens) - sequence.num_computed, now)

    def _advanced(self, sequence: Sequence, num_tokens: int, now: float) -> None:
        choice = sequence.choice
        if self.scheduler.cache.sheds_blocks:
            self.scheduler.end_chunk(sequence)
        if num_tokens:
            self.reporter.choice_advanced(choice, num_tokens, now)
        if choice.finish_reason is not None:
            last = choice.take_update()  # First, since it may fail.
            self.scheduler.remove(sequence)
            self._end_choice(last, choice, now)
        elif choice.has_update():
            self._updates.append(choice.take_update())

    def _end_early(self, request: Request, error: GenerationError | None) -> None:
        """Ends every unfinished choice, with the error or else as aborted."""
        if request.key not in self.requests:
            return
        now = self._clock()
        reason: FinishReason = "abort" if error is None else "error"
        self.counters.corrupted_requests += isinstance(error, NotFiniteError)
        for sequence in self.scheduler.queue.sequences_of(request):
            choice = sequence.choice
            last = ChoiceUpdate(request, choice.index, [], "", (), reason, None, error)
            if error is None:  # After an error, the choice's unsent output cannot be relied on.
                with contextlib.suppress(MemoryError):
                    choice.finish(reason)
                    last = choice.take_update()
            self.scheduler.remove(sequence)
            self._end_choice(last, choice, now)
        self._end_unstarted(request, reason, error, now)

    def _end_unstarted(
        self, request: Request, reason: FinishReason, error: GenerationError | None, now: float
    ) -> None:
        while request.num_unstarted:
            last = ChoiceUpdate(request, request.num_started, [], "", (), reason, None, error)
            request.num_started += 1
            self._end_choice(last, None, now)

    def _end_choice(self, last: ChoiceUpdate, choice: Choice | None, now: float) -> None:
        """The only way out: stop, length, abort and error all end here, once for each choice."""
        request = last.request
        request.num_ended += 1
        self._updates.append(last)
        self.reporter.choice_ended(last, choice, now)
        if request.num_ended == request.prepared.n:
            del self.requests[request.key]
            self.scheduler.encodings.release(request.encodings)
            self.counters.ended_requests += 1
            if not self.requests:
                self.reporter.went_idle()


def _vector_draws(request: Request, chunk: Chunk) -> list[Draw]:
    """For the chunk's pooled positions that have no vector yet."""
    if (pooled := request.prepared.pooled_positions) is None:
        return []
    positions = range(pooled.start + len(request.vectors), min(chunk.end, pooled.stop))
    return [Draw(position, request.prepared.sampling) for position in positions]


def _scoring_draws(request: Request, chunk: Chunk) -> list[Draw]:
    """For the prompt tokens that follow the chunk's positions, and have no score yet."""
    scoring, token_ids = request.prepared.prompt_scoring, request.prepared.prompt.token_ids
    if scoring is None:
        return []
    positions = range(len(request.prompt_scores), min(chunk.end, len(token_ids) - 1))
    return [Draw(position, scoring, given=token_ids[position + 1]) for position in positions]
