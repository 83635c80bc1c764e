"""Who waits for a costly grammar, on a clock that only masks and steps move."""

import itertools

import pytest

from tests.sim.answers import deliver, drain, make_engine, run_until, submit
from tests.sim.fakes import EOS, FakeGuesser, FakeMatcher, FakeRunner
from tokenmill.engine.request import PreparedRequest, Prompt
from tokenmill.engine.step import Sampling

SLOW = 0.5


def prepared(max_tokens, seconds=None, n=1):
    return PreparedRequest(
        "label",
        Prompt([2, 3, 4]),
        max_tokens,
        n=n,
        sampling=Sampling(temperature=1.0),
        eos_ids=frozenset([] if seconds is None else [EOS]),
        matcher=None if seconds is None else FakeMatcher(1000, seconds=seconds),
    )


def times_of_tokens(engine, clock, request):
    times, answer = [], request.recipient[0]
    while answer.finish_reason is None:
        engine.step()
        deliver(engine)
        times += [clock.now] * (len(answer.token_ids) - len(times))
    return times


def test_a_stream_waits_for_one_slow_mask_at_a_time_and_keeps_half_the_time():
    runner = FakeRunner(num_blocks=2048)
    engine = make_engine(runner)
    costly = submit(engine, prepared(6, SLOW, n=64))
    run_until(engine, lambda: all(len(each.token_ids) > 1 for each in costly.recipient))
    times = times_of_tokens(engine, runner.clock, submit(engine, prepared(500, seconds=0.0)))
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert SLOW < max(gaps) < SLOW + 0.05
    assert 0.4 < sum(gap for gap in gaps if gap < SLOW) / sum(gaps) < 0.6
    drain(engine)
    assert [len(each.token_ids) for each in costly.recipient] == [6] * 64


def test_a_cheap_grammar_that_shared_a_call_with_a_slow_one_does_not_queue_behind_it():
    runner = FakeRunner(num_blocks=2048)
    engine = make_engine(runner)
    costly, cheap = (
        submit(engine, prepared(50, SLOW, n=15)),
        submit(engine, prepared(9, seconds=0.0)),
    )
    run_until(engine, lambda: cheap.recipient[0].finish_reason)
    # Its first mask, the call that showed the cost, and at most two more.
    assert sum(len(each.token_ids) for each in costly.recipient) <= 15 + 15 + 2


def test_choices_share_their_first_mask():
    runner = FakeRunner()
    engine = make_engine(runner)
    submit(engine, prepared(1, SLOW, n=64))
    drain(engine)
    assert SLOW < runner.clock.now < 2 * SLOW


def test_cheap_masks_cost_no_step():
    steps = []
    for seconds in (None, 0.001):
        runner = FakeRunner(num_blocks=2048)
        engine = make_engine(runner)
        submit(engine, prepared(10, seconds, n=60))
        drain(engine)
        steps.append(runner.rows_per_step)
    assert steps[0] == steps[1]


@pytest.mark.parametrize("slow_part", ["masks", "guesses"])
def test_drafts_that_are_slow_to_try_cost_little_more_than_one_try(monkeypatch, slow_part):
    runner, guess = FakeRunner(num_blocks=2048), FakeGuesser.guess

    def guess_slowly(*args):
        runner.clock.now += SLOW
        return guess(*args)

    if slow_part == "masks":
        monkeypatch.setattr(
            FakeMatcher, "independent_copy", lambda _: FakeMatcher(1000, seconds=SLOW)
        )
    else:
        monkeypatch.setattr(FakeGuesser, "guess", guess_slowly)
    engine = make_engine(runner, max_draft_tokens=15)
    submit(engine, prepared(100, seconds=0.0))
    drain(engine)
    in_steps = len(runner.rows_per_step) * runner.free_rows * runner.row_seconds
    assert runner.clock.now - in_steps == pytest.approx(SLOW)


def test_a_crowd_under_grammars_tries_no_draft(monkeypatch):
    for name in "independent_copy", "guesser":
        monkeypatch.delattr(FakeMatcher, name)
    runner = FakeRunner(num_blocks=2048)
    engine = make_engine(runner, max_draft_tokens=15)
    submit(engine, prepared(20, seconds=0.0, n=runner.free_rows))
    drain(engine)
    assert engine.counters.draft_tokens == 0
