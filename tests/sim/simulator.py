"""Drives the real engine through one seeded scenario, and checks its promises all the way."""

import dataclasses
import itertools
import operator
import random
import weakref
from collections import Counter

from tests.sim.answers import deliver, make_engine, run_alone, submit
from tests.sim.fakes import FakeRunner
from tests.sim.scenario import make_scenario
from tokenmill.engine.audit import audit
from tokenmill.engine.records import Ledger

_MOST_IDLE_STEPS = 2_000  # Without a token. Far more than the longest prompt takes row by row.


class Narrowed:
    """A real runner, with the scenario's smaller pool and steps."""

    def __init__(self, runner, scenario):
        self.run, self.vocab_size, self.block_size = (
            runner.run,
            runner.vocab_size,
            runner.block_size,
        )
        self.num_blocks = min(scenario.num_blocks, runner.num_blocks)
        self.max_rows = min(scenario.max_rows, runner.max_rows)
        self.free_rows = scenario.free_rows


def simulate(seed, real_runner=None):
    """Returns how often each rare thing happened. A failure names its seed."""
    try:
        return _Simulation(seed, real_runner).run()
    except Exception as error:
        flag = " --real" if real_runner else ""
        error.add_note(
            f"Seed {seed}. Repeat it: python -m tests.sim --first {seed} --count 1{flag}"
        )
        raise


class _Simulation:
    def __init__(self, seed, real_runner):
        self.rng = random.Random(f"faults {seed}")
        self.scenario = scenario = make_scenario(seed, real_runner and real_runner.block_size)
        if real_runner:
            self.runner, self.oracle = Narrowed(real_runner, scenario), real_runner
        else:
            self.oracle = FakeRunner(num_blocks=64, block_size=16, max_rows=256)
            self.runner = FakeRunner(
                scenario.num_blocks,
                scenario.block_size,
                scenario.max_rows,
                scenario.free_rows,
                scenario.row_seconds,
            )
        self.engine = make_engine(self.runner, **dataclasses.asdict(scenario.config))
        self.engine.reporter.observers.append(self)
        self.requests = []
        self.aborted = set()
        self.marks = Counter()
        self.recorded_endings = Counter()
        self.last_counters = dataclasses.replace(self.engine.counters)
        self.num_idle_steps = 0

    def on_step(self, record):
        advanced = record.first_token_latencies or record.inter_token_latencies
        self.num_idle_steps = 0 if advanced else self.num_idle_steps + 1
        assert self.num_idle_steps < _MOST_IDLE_STEPS, "progress: steps go by without a token"

    def on_finish(self, record):
        self.recorded_endings[record.finish_reason] += 1

    def run(self):
        arrivals = self.scenario.all_prepared[::-1]
        while arrivals or self.engine.requests:
            while arrivals and (
                not self.engine.requests or self.rng.random() < self.scenario.arrival_chance
            ):
                self.requests.append(submit(self.engine, arrivals.pop()))
            self._inject_faults()
            if self.engine.requests:
                self.engine.step()
            deliver(self.engine)
            self._check_accounts()
            self.marks["dear masks"] += any(
                each.choice.mask_was_dear for each in self.engine.scheduler.running
            )
        self._check_endings()
        self._check_cache_hits()
        self._check_answers()
        self._check_nothing_is_left()
        counters = self.engine.counters
        for name in ("preemptions", "evictions", "forks", "prefix_cache_hits"):
            self.marks[name] += getattr(counters, name)
        self.marks["drafts accepted"] += counters.accepted_draft_tokens
        self.marks["drafts rejected"] += counters.draft_tokens - counters.accepted_draft_tokens
        return self.marks

    def _inject_faults(self):
        if self.rng.random() < self.scenario.reset_chance:
            self.engine.reset_prefix_cache()
        if self.rng.random() >= self.scenario.abort_chance:
            return
        preempted = [each.request for each in self.engine.scheduler.waiting if _is_preempted(each)]
        target = self.rng.choice(preempted or self.requests)  # Perhaps one that has ended.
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
        sequences = self.engine.scheduler.sequences_of(request)
        if request.scheduled_time is None:
            return "while queued"
        if not request.prompt_done:
            return "in prefill"
        if any(map(_is_preempted, sequences)):
            return "while preempted"
        return "with a choice finished" if request.num_ended else "while decoding"

    def _check_accounts(self):
        ledger = audit(self.engine)
        answers = [answer for request in self.requests for answer in request.recipient]
        assert ledger.requests == sum(map(_is_open, self.requests)), "ledger: requests"
        assert ledger.sequences == sum(not each.finish_reason for each in answers), (
            "ledger: choices"
        )
        assert len(self.engine.scheduler.running) <= self.scenario.config.max_num_seqs
        counters = dataclasses.replace(self.engine.counters)
        for name in counters.__slots__:
            assert getattr(counters, name) >= getattr(self.last_counters, name), f"{name} went down"
        self.last_counters = counters

    def _check_endings(self):
        answers = [answer for request in self.requests for answer in request.recipient]
        reasons = Counter(answer.finish_reason for answer in answers)
        assert reasons == self.recorded_endings, "one ending: observers saw other endings"
        assert self.engine.counters.generation_tokens == sum(len(a.token_ids) for a in answers)
        self.marks.update({f"ended by {reason}": count for reason, count in reasons.items()})

    def _check_cache_hits(self):
        """A hit needs another request with the same salt and the same tokens up to there."""
        for request in self.requests:
            prompt = request.prepared.prompt_token_ids
            shared = [
                _num_shared(prompt, other.prepared.prompt_token_ids + answer.token_ids)
                for other in self.requests
                if other is not request and other.prepared.cache_salt == request.prepared.cache_salt
                for answer in other.recipient
            ]
            assert request.num_cached_tokens <= max(shared, default=0), "cache: a foreign hit"

    def _check_answers(self):
        for request in self.requests:
            for index, answer in enumerate(request.recipient):
                alone = run_alone(self.oracle, request.prepared, request.seed + index)
                (expected,) = alone.recipient
                if answer.finish_reason == "abort":
                    assert request in self.aborted, "own answer: aborted by another's abort"
                    assert answer.scores == expected.scores[: len(answer.scores)], "same answer"
                else:
                    assert answer == expected, "same answer"
                if request.prompt_done:
                    assert request.prompt_scores == alone.prompt_scores, "same answer: the prompt"
            self.marks["constrained"] += (
                request.prepared.matcher is not None and request.prompt_done
            )

    def _check_nothing_is_left(self):
        assert audit(self.engine) == Ledger(0, 0, 0), "leak: the ledger is not zero"
        references = [weakref.ref(request) for request in self.requests]
        self.requests.clear()
        self.aborted.clear()
        assert not any(each() for each in references), "leak: a request is still referred to"


def _num_shared(one, other):
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _is_preempted(sequence):
    return sequence.choice.num_generated and not sequence.blocks


def _is_open(request):
    return any(answer.finish_reason is None for answer in request.recipient)
