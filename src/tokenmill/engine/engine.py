"""The life of a request, from `add` to the one way out. A step is schedule, run, absorb."""

import dataclasses
import itertools
import random
from collections.abc import Callable

from tokenmill.engine.choice import Choice
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.masker import Masker, MaskFunction
from tokenmill.engine.pacer import Pacer
from tokenmill.engine.records import Counters, Ledger, Stats
from tokenmill.engine.reporter import Reporter
from tokenmill.engine.request import ChoiceUpdate, Request
from tokenmill.engine.scheduler import Batch, Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step import Chunk, Draw, Drawn, Runner, Step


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
    ) -> None:
        self.counters = Counters()
        self.reporter = Reporter(self.counters)
        self._runner = runner
        self._config = config
        self._clock = clock
        self._masker = Masker(compute_masks, clock)
        self._pacer = Pacer(config.busy_step_seconds, config.idle_step_seconds, runner.free_rows)
        self._keys = itertools.count()
        self._seeds = random.Random(config.seed)
        self.clear()

    def clear(self) -> None:
        """Starts again with no requests and an empty cache, whatever state it was left in."""
        self.scheduler = Scheduler(self._runner, self._config, self._pacer, self.counters)
        self.requests: dict[int, Request] = {}  # The one table of live requests, by our own key.
        self._updates: list[ChoiceUpdate] = []
        self.reporter.went_idle()

    def add(self, *requests: Request) -> None:
        """Queues the prompts of one call."""
        for request in requests:
            request.key = next(self._keys)
            seed = request.prepared.seed
            request.seed = self._seeds.getrandbits(64) if seed is None else seed
            request.queued_time = self._clock()
            self.requests[request.key] = request
            self.scheduler.queue_choices(request)

    def abort(self, request: Request) -> None:
        """Ends its unfinished choices, started or not. Does nothing if it has ended."""
        if request.key not in self.requests:
            return
        now = self._clock()
        for sequence in self.scheduler.sequences_of(request):
            sequence.choice.finish("abort")
            self._retire(sequence, now)
        while request.num_unstarted:
            request.num_started += 1
            index = request.num_started - 1
            self._end_choice(ChoiceUpdate(request, index, [], "", (), "abort", None), None, now)

    def abort_labelled(self, labels: frozenset[str]) -> None:
        for request in [each for each in self.requests.values() if each.prepared.label in labels]:
            self.abort(request)

    def step(self, before_run: Callable[[], None] | None = None) -> None:
        """Computes one batch; there must be a request. `before_run` may call `take_updates`."""
        self._masker.prepare(self.scheduler.running)
        batch = self.scheduler.schedule()
        self._ask_for_draws(batch)
        if before_run is not None:
            before_run()
        if not batch.chunks:  # All that had a mask were preempted.
            return
        started = self._clock()
        results = self._runner.run(Step(batch.chunks, batch.copies))
        ended = self._clock()
        if len(batch.chunks) > batch.num_decoding:
            self._pacer.measure(batch.chunks, ended - started)

        self.reporter.step_began(batch.num_rows, started, ended)
        offset = 0
        for sequence, chunk in zip(batch.sequences, batch.chunks, strict=True):
            own = results[offset : offset + len(chunk.draws)]
            offset += len(own)
            if sequence.decoding:
                self._absorb_decoded(sequence, own, ended)
            else:
                self._absorb_prefilled(sequence, chunk, own, started, ended)
        self.reporter.step_ended()

    def take_updates(self) -> list[ChoiceUpdate]:
        updates, self._updates = self._updates, []
        return updates

    def reset_prefix_cache(self) -> None:
        self.scheduler.pool.forget_prefixes()

    def ledger(self) -> Ledger:
        scheduler, requests = self.scheduler, list(self.requests.values())
        num_started = len(scheduler.waiting)
        num_started += sum(1 + len(each.siblings) for each in scheduler.running.copy())
        num_unstarted = sum(request.num_unstarted for request in requests)
        return Ledger(len(requests), num_started + num_unstarted, max(scheduler.pool.num_held, 0))

    def stats(self) -> Stats:
        pool, ledger = self.scheduler.pool, self.ledger()
        num_running = min(len(self.scheduler.running), ledger.sequences)
        num_cached = min(len(pool.cached), pool.num_blocks - ledger.kv_blocks)
        return Stats(
            running=num_running,
            waiting=ledger.sequences - num_running,
            held_blocks=ledger.kv_blocks,
            cached_blocks=num_cached,
            free_blocks=pool.num_blocks - ledger.kv_blocks - num_cached,
            counters=dataclasses.replace(self.counters),
        )

    def block_states(self) -> bytes:
        return self.scheduler.pool.states()

    def _ask_for_draws(self, batch: Batch) -> None:
        for sequence, chunk in zip(batch.sequences, batch.chunks, strict=True):
            request, choice = sequence.request, sequence.choice
            if sequence.decoding:
                choices = [choice]
                draws = chunk.draws = list(map(choice.draw_after, range(chunk.start, chunk.end)))
            else:
                choices = []
                if chunk.end == len(sequence.tokens) and request.prepared.max_tokens:
                    choices = [choice, *(each.choice for each in sequence.siblings)]
                draws = [each.draw_after(chunk.end - 1) for each in choices]
                chunk.draws = _prompt_draws(request, chunk) + draws
            if request.prepared.matcher is not None and choices:
                self._constrain(choices, draws)

    def _constrain(self, choices: list[Choice], draws: list[Draw]) -> None:
        """A draw for each choice, with no draft. Those that share a row are all at their start."""
        if choices[0].awaits_mask:
            self._masker.compute(choices[:1])
        mask = choices[0].mask
        for choice, draw in zip(choices, draws, strict=True):
            draw.mask = mask
            if mask is None:  # Its row still runs, since others may count on its blocks.
                choice.finish("error")

    def _absorb_decoded(self, sequence: Sequence, results: list[Drawn], now: float) -> None:
        """Each result is what would have been drawn anyway, while the draft before it was right."""
        choice, num_known = sequence.choice, sequence.num_computed + 1
        draft = sequence.tokens[num_known:]
        del sequence.tokens[num_known:]
        num_accepted = 0
        while choice.finish_reason is None:
            drawn = results[num_accepted]
            choice.accept(drawn)
            sequence.num_computed += 1
            if num_accepted == len(draft) or drawn.token != draft[num_accepted]:
                break
            num_accepted += 1
        self.counters.accepted_draft_tokens += num_accepted
        self._advanced(sequence, len(sequence.tokens) - num_known, now)

    def _absorb_prefilled(
        self, sequence: Sequence, chunk: Chunk, results: list[Drawn], started: float, now: float
    ) -> None:
        request = sequence.request
        if request.scheduled_time is None:
            request.scheduled_time = started
            request.num_cached_tokens = chunk.start
            if self._config.enable_prefix_caching:
                self.counters.prefix_cache_queries += len(sequence.tokens)
                self.counters.prefix_cache_hits += chunk.start
        sequence.num_computed = chunk.end
        num_scored = sum(draw.given is not None for draw in chunk.draws)
        request.prompt_scores.extend(results[:num_scored])
        if chunk.end < len(sequence.tokens):
            return

        if not request.prompt_done:
            request.prompt_done = True
            self.counters.prompt_tokens += len(sequence.tokens)
        family = self.scheduler.fork(sequence)
        if request.num_unstarted and not sequence.choice.num_generated:
            self.scheduler.queue_choices(request)
        for each, drawn in itertools.zip_longest(family, results[num_scored:]):
            if drawn is None:  # The prompt was only to be scored.
                each.choice.finish("length")
            elif each.choice.finish_reason is None:
                each.choice.accept(drawn)
            each.decoding = True
            self._advanced(each, len(each.tokens) - chunk.end, now)

    def _advanced(self, sequence: Sequence, num_tokens: int, now: float) -> None:
        choice = sequence.choice
        if num_tokens:
            self.reporter.choice_advanced(choice, num_tokens, now)
        if choice.finish_reason is not None:
            self._retire(sequence, now)
        elif choice.has_update():
            self._updates.append(choice.take_update())

    def _retire(self, sequence: Sequence, now: float) -> None:
        self.scheduler.remove(sequence)
        self._end_choice(sequence.choice.take_update(), sequence.choice, now)

    def _end_choice(self, last: ChoiceUpdate, choice: Choice | None, now: float) -> None:
        """The only way out: stop, length, abort and error all end here, once for each choice."""
        request = last.request
        request.num_ended += 1
        self._updates.append(last)
        self.reporter.choice_ended(last, choice, now)
        if request.num_ended == request.prepared.n:
            del self.requests[request.key]
            self.counters.ended_requests += 1
            if not self.requests:
                self.reporter.went_idle()


def _prompt_draws(request: Request, chunk: Chunk) -> list[Draw]:
    """Scores the prompt tokens that follow the chunk's positions, unless that has been done."""
    scoring, prompt = request.prepared.prompt_scoring, request.prepared.prompt_token_ids
    if scoring is None:
        return []
    positions = range(len(request.prompt_scores), min(chunk.end, len(prompt) - 1))
    return [Draw(position, scoring, given=prompt[position + 1]) for position in positions]
