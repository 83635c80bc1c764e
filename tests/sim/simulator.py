"""Drives the real engine through one seeded scenario, and checks its promises all the way."""

import dataclasses
import itertools
import math
import operator
import random
import weakref
from collections import Counter

from tests.sim.answers import (
    answer_alone,
    deliver,
    drain,
    make_engine,
    new_request,
    prompt_scores_alone,
    submit,
    vectors_alone,
)
from tests.sim.disk import FakeDisk
from tests.sim.fakes import FakeDraftRunner, FakeRunner, FakeScores, fake_adapter
from tests.sim.faults import FaultyRunner
from tests.sim.head import FakeHead, with_head
from tests.sim.liveness import Liveness
from tests.sim.pooling import TextLiveness, as_pooling
from tests.sim.scenario import make_disk_scenario, make_scenario, with_grammars
from tests.sim.spans import FakeTower, with_spans
from tests.support.audit import audit
from tokenmill.engine.drafts.model import DraftModel
from tokenmill.engine.records import Counters, Ledger
from tokenmill.engine.request import PreparedRequest, Prompt
from tokenmill.engine.step import NO_BLOCK
from tokenmill.utils.token_ids import packed

_MOST_IDLE_STEPS = 2_000  # Without a token. Far more than the longest prompt takes row by row.
_MOST_STEPS = 50_000

_totals = operator.attrgetter(*Counters.__slots__)


def simulate(
    seed,
    real_runner=None,
    real_adapter=None,
    pooling=False,
    disk=False,
    spans=False,
    grammars=False,
    head=False,
):
    """Returns how often each rare thing happened. A failure names its seed."""
    try:
        make_adapter = real_adapter if real_runner else fake_adapter
        scenario = (make_disk_scenario if disk else make_scenario)(seed, real_runner, make_adapter)
        scenario = with_spans(scenario, seed) if spans else scenario
        scenario = with_grammars(scenario, seed) if grammars else scenario
        scenario = with_head(scenario, seed) if head else scenario
        return _Simulation(
            seed, as_pooling(scenario, seed, spans) if pooling else scenario, real_runner
        ).run()
    except Exception as error:
        flag = " --real" * bool(real_runner) + " --pooling" * pooling + " --disk" * disk
        flag += " --spans" * spans + " --grammars" * grammars + " --head" * head
        error.add_note(
            f"Seed {seed}. Repeat it: python -m tests.sim --first {seed} --count 1{flag}"
        )
        raise


class _Simulation:
    def __init__(self, seed, scenario, real_runner):
        self.rng = random.Random(f"faults {seed}")
        self.scenario = scenario
        self.marks = Counter()
        self.oracle = real_runner or FakeRunner(256, 16, 256, cache_groups=scenario.cache_groups)
        runner = real_runner or FakeRunner(
            scenario.num_blocks,
            scenario.block_size,
            scenario.max_rows,
            scenario.free_rows,
            scenario.row_seconds,
            scenario.cache_groups,
        )
        self.runner = FaultyRunner(runner, scenario, self.rng, self.marks)
        self.disk = self.runner.disk = scenario.disk and FakeDisk(
            self.runner, scenario.disk, self.rng, self.marks
        )
        draft_model = scenario.draft and DraftModel(
            FakeDraftRunner(scenario.draft, scenario.block_size, self.rng, self.marks), 4096, 0.02
        )
        if self.disk and scenario.earlier_prompts:
            self._fill_the_disk(runner)
        fake = FakeHead(runner, scenario, self.rng, self.marks) if scenario.head else None
        settings = dataclasses.asdict(scenario.config)
        self.engine = make_engine(
            self.runner, draft_model, self.disk, fake and fake.head, **settings
        )
        if fake:
            fake.engine = self.engine
        self.tower = FakeTower(scenario, self.runner, self.rng, self.marks)
        self.tower.engine = self.engine
        self.engine.reporter.observers.append(self)
        self._watch_the_scheduler()
        self.dropped = set()  # By a restart.
        self.requests = {}  # With the memory of each.
        self.open = []
        self.aborted = set()
        self.recorded_endings = Counter()
        self.last_totals = _totals(self.engine.counters)
        self.num_steps = self.num_idle_steps = 0

    def _fill_the_disk(self, runner):
        engine = make_engine(runner, store=self.disk)
        for prompt in self.scenario.earlier_prompts:
            submit(engine, PreparedRequest("earlier", Prompt(prompt), max_tokens=1))
            drain(engine)
            self.disk.stop_writer(finishes=True)
        self.runner.lose_memory()

    def _watch_the_scheduler(self):
        self.queue = self.engine.scheduler.queue
        self.published = self.engine.scheduler.cache.pool.digests.keys()
        liveness = Liveness if self.scenario.cache_groups else TextLiveness
        self.liveness = liveness(self.engine, self.runner, self.marks)

    def _step(self):
        """A request for encodings has no chunk, so the runner does not see its turn."""
        scheduler = self.engine.scheduler

        def schedule(seconds_spent):
            batch = type(scheduler).schedule(scheduler, seconds_spent)
            if batch.encoded:
                self.liveness.check([batch.encoded])
            return batch

        scheduler.schedule = schedule
        self.engine.step()
        del scheduler.schedule

    def on_step(self, record):
        advanced = record.first_token_latencies or record.inter_token_latencies
        self.num_idle_steps = 0 if advanced else self.num_idle_steps + 1
        assert self.num_idle_steps < _MOST_IDLE_STEPS, "progress: steps go by without a token"

    def on_finish(self, record):
        self.recorded_endings[record.finish_reason] += 1
        self.num_idle_steps = 0

    def run(self):
        arrivals = self.scenario.calls[::-1]
        while arrivals or self.engine.requests:
            while arrivals and (
                not self.engine.requests or self.rng.random() < self.scenario.arrival_chance
            ):
                self._submit(arrivals.pop())
            self._inject_faults()
            if self.engine.requests:
                self.runner.begin_step(self.queue.running, self._check_plan)
                self.tower.begin_step()
                self._step()
                self.num_steps += 1
                assert self.num_steps < _MOST_STEPS, "progress: the requests never end"
                if self.runner.has_lost_restores:
                    self._watch_the_scheduler()  # Anew, since whoever lost a turn may be late.
            if self.disk:
                self.disk.run_writer()
            deliver(self.engine)
            self._check_accounts()
        self._check_failures()
        self._check_endings()
        self._check_cache_hits()
        self._check_answers()
        self._check_nothing_is_left()
        counters = self.engine.counters
        for name in (
            "preemptions",
            "evictions",
            "forks",
            "prefix_cache_hits",
            "corrupted_requests",
        ):
            self.marks[name] += getattr(counters, name)
        self.marks["drafts accepted"] += counters.accepted_draft_tokens
        self.marks["drafts rejected"] += counters.draft_tokens - counters.accepted_draft_tokens
        return self.marks

    def _submit(self, call):
        call = [(_with_packed_ids(prepared), memory) for prepared, memory in call]
        requests = {
            new_request(p, prompt_scores=FakeScores(memory), vectors=FakeScores(memory)): memory
            for p, memory in call
        }
        self.engine.add(*requests)
        self.requests |= requests
        self.open += requests

    def _restart(self):
        """As by Ctrl-C, which the disk's writer survives, by a clean exit, or by a kill."""
        deliver(self.engine)
        how = self.rng.choice(["interrupts", "exits", "kills"])
        self.marks[how] += 1
        if self.disk and how != "interrupts":
            self.disk.stop_writer(finishes=how == "exits")
        self.engine.clear()
        self.tower.forget()
        if how != "interrupts":
            self.runner.lose_memory()
        self.runner.bad_blocks.clear()
        self._watch_the_scheduler()
        for request in filter(_is_open, self.open):
            self.dropped.add(request)
            for answer in request.recipient:
                if answer.finish_reason is None:
                    answer.finish_reason = "abort"
                    self.recorded_endings["abort"] += 1

    def _inject_faults(self):
        if self.rng.random() < self.scenario.restart_chance:
            self._restart()
        if self.rng.random() < self.scenario.reset_chance:
            self.engine.reset_prefix_cache()
            self.tower.forget()
        if self.rng.random() >= self.scenario.abort_chance:
            return
        waiting = [each for call in self.queue.calls.values() for each in call.waiting]
        preempted = [each.request for each in waiting if _is_preempted(each)]
        target = self.rng.choice(preempted or list(self.requests))  # Perhaps one that has ended.
        by_label = self.rng.random() < 0.3
        namesakes = [each for each in self.requests if each.prepared.label == target.prepared.label]
        victims = [each for each in (namesakes if by_label else [target]) if _is_open(each)]
        self.marks.update(f"abort {self._phase(each)}" for each in victims)
        self.marks["abort of namesakes"] += len(victims) > 1
        self.marks["abort beside a namesake"] += 0 < len(victims) < sum(map(_is_open, namesakes))
        self.aborted.update(victims)
        if by_label:
            self.engine.abort_labelled(frozenset([target.prepared.label]))
        else:
            self.engine.abort(target)
        deliver(self.engine)
        assert not any(map(_is_open, victims)), "one ending: an abort left a choice open"

    def _phase(self, request):
        sequences = self.queue.sequences_of(request)
        if any(encoding.work for encoding in request.encodings.values()):
            return "while encoding"
        if request.scheduled_time is None:
            return "while queued"
        if not request.prompt_done:
            return "in prefill"
        if any(map(_is_preempted, sequences)):
            return "while preempted"
        return "with a choice finished" if request.num_ended else "while decoding"

    def _check_plan(self, chunks):
        if not self.runner.has_lost_restores:
            self.liveness.check(chunks)
        self.tower.check(chunks)
        self.marks["adapters mixed"] += len({chunk.adapter for chunk in chunks.values()}) > 2
        for sequence, chunk in chunks.items():
            if self.engine.scheduler.cache.sheds_blocks:
                self._check_windows_and_state(sequence, chunk)
            if sequence.decoding:
                self.marks["drafts under a grammar"] += sum(bool(it.mask) for it in chunk.draws[1:])
                assert self.published.isdisjoint(self.runner.written_by(chunk)), (
                    "cache: a decode writes to a published block"
                )

    def _check_windows_and_state(self, sequence, chunk):
        size, marks = self.runner.block_size, self.marks
        is_hit = chunk.start > 0 and sequence.request.scheduled_time is None
        for group, table in zip(self.runner.cache_groups, chunk.tables, strict=True):
            if group.window is not None:
                num_behind = max((chunk.start - group.window) // size - 1, 0)
                assert table.count(NO_BLOCK) >= num_behind, "leak: blocks behind a window are held"
                marks["hits past a window"] += is_hit and table[0] == NO_BLOCK
            elif group.state_blocks:
                marks["hits on a snapshot"] += is_hit
                marks["states saved for drafts"] += sequence.decoding and len(chunk.saves)
                marks["states kept after a failure"] += sequence.lease.keeps_state

    def _check_accounts(self):
        assert self.published.isdisjoint(self.runner.bad_blocks), "cache: a bad block is published"
        ledger = audit(self.engine)
        self.open = list(filter(_is_open, self.open))
        num_open = len([a for each in self.open for a in each.recipient if not a.finish_reason])
        assert ledger.requests == len(self.open), "ledger: requests"
        assert ledger.sequences == num_open, "ledger: choices"
        assert len(self.queue.running) <= self.scenario.config.max_num_seqs
        totals = _totals(self.engine.counters)
        assert all(map(operator.ge, totals, self.last_totals)), "a total went down"
        self.last_totals = totals

    def _check_failures(self):
        self.had_no_memory = any(memory.num_uses < 0 for memory in self.requests.values())
        for request, memory in self.requests.items():
            has_failed = any(answer.error for answer in request.recipient)
            if has_failed:
                assert memory.num_uses < 0 or request in self.runner.blamed, (
                    "own answer: failed by another's fault"
                )
                self.marks["failed outside the model"] += memory.num_uses < 0
            self.marks["failed requests"] += has_failed
            self.marks["slow masks"] += request.slow_mask_seconds > 0
            memory.num_uses = math.inf  # For its answer alone.

    def _check_endings(self):
        answers = [answer for request in self.requests for answer in request.recipient]
        reasons = Counter(answer.finish_reason for answer in answers)
        assert reasons == self.recorded_endings, "one ending: observers saw other endings"
        num_lost = self.engine.counters.generation_tokens - sum(len(a.token_ids) for a in answers)
        has_excuse = self.had_no_memory or self.runner.blamed or self.dropped
        assert not num_lost or has_excuse, "tokens are miscounted"
        self.marks.update({f"ended by {reason}": count for reason, count in reasons.items()})

    def _check_cache_hits(self):
        """A hit needs another request with the same salt, adapter and tokens up to there."""
        for request in self.requests:
            if not request.num_cached_tokens:
                continue
            prompt = request.prepared.prompt.token_ids
            shared = [
                _num_shared(prompt, [*other.prepared.prompt.token_ids, *self._output(other, index)])
                for other in self.requests
                if other is not request and _cache_keys(other) == _cache_keys(request)
                for index in range(other.prepared.n)
            ]
            if _cache_keys(request) == (None, None):
                shared += [_num_shared(prompt, each) for each in self.scenario.earlier_prompts]
            assert request.num_cached_tokens <= max(shared, default=0), "cache: a foreign hit"
            self.marks["hits under an adapter"] += request.prepared.adapter is not None

    def _output(self, request, index):
        """A request that failed or was dropped may have computed more tokens than it delivered."""
        answer = request.recipient[index]
        if answer.error is not None or request in self.dropped:
            answer = answer_alone(self.oracle, request.prepared, request.seed + index, math.inf)
        return answer.token_ids

    def _check_answers(self):
        for request in self.requests:
            prepared = request.prepared
            for index, answer in enumerate(request.recipient):
                is_cut = answer.finish_reason == "abort" or answer.error is not None
                most_tokens = len(answer.token_ids) if is_cut else math.inf
                expected = answer_alone(self.oracle, prepared, request.seed + index, most_tokens)
                if answer.finish_reason == "abort" and request not in self.dropped:
                    assert request in self.aborted, "own answer: aborted by another's abort"
                if is_cut:
                    assert answer.scores == expected.scores, "same answer"
                else:
                    assert answer == expected, "same answer"
            if request.prompt_done:
                scores = prompt_scores_alone(self.oracle, prepared)
                assert request.prompt_scores == scores, "same answer: the prompt"
                assert request.vectors == vectors_alone(self.oracle, prepared), (
                    "same answer: vectors"
                )
            self.marks["constrained"] += (
                request.prepared.matcher is not None and request.prompt_done
            )

    def _check_nothing_is_left(self):
        assert audit(self.engine) == Ledger(0, 0, 0), "leak: the ledger is not zero"
        references = [weakref.ref(request) for request in self.requests]
        adapters = weakref.WeakSet(filter(None, (each.prepared.adapter for each in self.requests)))
        self.scenario.calls.clear()
        self.requests.clear()
        self.aborted.clear()
        self.dropped.clear()
        self.runner.forget()
        assert not any(each() for each in references), "leak: a request is still referred to"
        assert not adapters, "leak: an adapter is still held"


def _with_packed_ids(prepared):
    prompt = dataclasses.replace(prepared.prompt, token_ids=packed(prepared.prompt.token_ids))
    return dataclasses.replace(prepared, prompt=prompt)


def _cache_keys(request):
    prepared = request.prepared
    return prepared.cache_salt, prepared.adapter and prepared.adapter.digest


def _num_shared(one, other):
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _is_preempted(sequence):
    return sequence.choice.num_generated and not sequence.running


def _is_open(request):
    return None in [answer.finish_reason for answer in request.recipient]
