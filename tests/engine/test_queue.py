"""Whose turn it is. The simulator checks that no turn changes an answer."""

import random
import tracemalloc
from types import SimpleNamespace

import pytest

from tests.engine.helpers import is_done, lengths, prepared, tokens
from tests.sim.answers import deliver, drain, make_engine, run_until, submit, submit_call
from tests.sim.fakes import FakeRunner
from tokenmill.engine.step import Drawn, Sampling


def roomy_runner():
    return FakeRunner(num_blocks=8192, block_size=16, max_rows=2048, row_seconds=0.0001)


def run_steps(engine, count):
    for _ in range(count):
        engine.step()
    deliver(engine)


def test_a_request_for_every_slot_waits_for_nobody_and_holds_up_nobody():
    engine = make_engine(roomy_runner())
    stream = submit(engine, prepared(tokens(20), 400))
    engine.step()
    wide, third = submit(engine, prepared(tokens(20, 1), n=128)), submit(engine, prepared([5]))
    run_steps(engine, 1)
    assert is_done(third)
    run_steps(engine, 4)
    assert is_done(wide) and lengths(stream) == [6]
    assert engine.counters.preemptions == 0


@pytest.mark.parametrize("priority", [-100, 0])
@pytest.mark.parametrize(("num_prompts", "n"), [(1, 128), (500, 1), (4, 64)])
def test_a_newcomer_gets_a_slot_from_a_call_that_has_them_all(priority, num_prompts, n):
    engine = make_engine(roomy_runner())
    submit_call(engine, [prepared(tokens(4, seed), 1000, n=n) for seed in range(num_prompts)])
    run_until(engine, lambda: engine.stats().running == 128)
    newcomer = submit(engine, prepared(tokens(9), priority=priority))
    run_steps(engine, 1)
    assert is_done(newcomer) and engine.counters.preemptions == 1


def test_an_urgent_request_takes_all_the_slots_that_it_needs_and_a_lesser_one_none():
    engine = make_engine(roomy_runner())
    submit(engine, prepared(tokens(4), 1000, n=128))
    run_steps(engine, 1)
    lesser = submit(engine, prepared(tokens(4, 1), 1000, priority=1))
    urgent = submit(engine, prepared(tokens(4, 2), 1000, n=100, priority=-1))
    run_steps(engine, 5)
    assert (urgent.num_running, lesser.num_running) == (100, 0)


def test_an_urgent_request_takes_blocks():
    engine = make_engine(FakeRunner(num_blocks=64))
    hog = submit(engine, prepared(tokens(200), 50))
    run_until(engine, lambda: hog.prompt_done)
    urgent = submit(engine, prepared(tokens(60, 1), priority=-1))
    run_steps(engine, 1)
    assert is_done(urgent) and not is_done(hog)


def test_wide_calls_share_the_slots_evenly():
    engine = make_engine(roomy_runner())
    first = submit(engine, prepared(tokens(4), 1000, n=128))
    run_steps(engine, 1)
    second = submit(engine, prepared(tokens(4, 1), 1000, n=128))
    run_steps(engine, 5)
    assert (first.num_running, second.num_running) == (64, 64)


def test_a_crowd_of_small_calls_is_served_in_order_with_no_preemption():
    engine = make_engine(roomy_runner())
    crowd = [submit(engine, prepared(tokens(30, seed), 4, n=8)) for seed in range(40)]
    drain(engine)
    times = [request.first_token_time for request in crowd]
    assert times == sorted(times) and engine.counters.preemptions == 0


def test_a_wide_request_ends_although_single_ones_never_stop_coming():
    engine = make_engine(roomy_runner(), max_num_seqs=8)
    wide = submit(engine, prepared(tokens(9), 3, n=20))
    for seed in range(20 * 3):
        submit_call(engine, [prepared(tokens(3, seed), 3)])
        submit_call(engine, [prepared(tokens(4, seed), 3)])
        submit_call(engine, [prepared(tokens(5, seed), 3)])
        run_steps(engine, 1)
    assert is_done(wide) and engine.stats().waiting > 0


@pytest.mark.parametrize(("length", "num_steps"), [(14, 1), (40, 17)])
def test_a_prompt_that_does_not_fit_yet_lets_others_pass_and_loses_no_time_by_it(length, num_steps):
    def first_token_step(has_company):
        engine = make_engine(FakeRunner(num_blocks=64, max_rows=256, row_seconds=1e-5))
        elder = submit(engine, prepared(tokens(100), 30))
        run_until(engine, lambda: elder.prompt_done)
        long = submit(engine, prepared(tokens(230, 1)))
        if has_company:
            later = submit(engine, prepared(tokens(length, 2), 200))
            run_steps(engine, num_steps)
            assert later.prompt_done
        run_until(engine, lambda: is_done(long))
        return engine.counters.steps

    assert first_token_step(True) == first_token_step(False)


def test_passing_wastes_little_when_the_pool_is_always_full():
    rng = random.Random(0)
    runner = FakeRunner(num_blocks=300, block_size=16, max_rows=2048)
    runner.run = lambda step: [Drawn(5, 0.0, 1, []) for each in step.chunks for _ in each.draws]
    engine = make_engine(runner)
    sizes = [(rng.randint(20, 1000), rng.randint(10, 60)) for _ in range(60)]
    for seed, (length, max_tokens) in enumerate(sizes):
        submit(engine, prepared(tokens(length, seed), max_tokens))
    rows = []
    observer = SimpleNamespace(on_step=lambda step: rows.append(step.num_rows), on_finish=id)
    engine.reporter.observers.append(observer)
    drain(engine)
    assert sum(rows) < 1.04 * sum(map(sum, sizes))


def test_a_long_prompt_and_short_ones_take_turns():
    engine = make_engine(FakeRunner(num_blocks=2048, max_rows=50, row_seconds=1e-5))
    long = submit(engine, prepared(tokens(1000)))
    run_steps(engine, 1)
    shorts = [submit(engine, prepared(tokens(50, seed))) for seed in range(1, 31)]
    run_steps(engine, 1)
    assert is_done(shorts[0])
    run_steps(engine, 2 * 19 - 1)
    assert is_done(long) and sum(map(is_done, shorts)) == 19


@pytest.mark.parametrize("max_tokens", [0, 1, 2])
@pytest.mark.parametrize(("num_calls", "length"), [(1, 50), (1, 120), (2, 120)])
def test_calls_of_many_prompts_leave_every_other_step_to_a_longer_prompt(
    max_tokens, num_calls, length
):
    engine = make_engine(FakeRunner(num_blocks=2048, max_rows=50, row_seconds=1e-5))
    for call in range(num_calls):
        submit_call(
            engine, [prepared(tokens(length, 30 * call + i), max_tokens) for i in range(30)]
        )
    run_steps(engine, 15)
    later = submit(engine, prepared(tokens(480, 99)))
    run_steps(engine, 2 * 10)
    assert is_done(later)


def test_nobody_overtakes_on_the_turn_of_a_more_urgent_call():
    engine = make_engine(FakeRunner(num_blocks=2048, max_rows=50, row_seconds=1e-5))
    submit(engine, prepared(tokens(500), priority=1))
    run_steps(engine, 1)
    lesser = [submit(engine, prepared(tokens(50, seed), priority=1)) for seed in range(1, 21)]
    urgent = submit(engine, prepared([*tokens(500), 1, 2]))
    run_steps(engine, 10)
    assert is_done(urgent) and not any(map(is_done, lesser))


def test_a_short_prompt_does_not_compute_a_prefix_that_a_long_one_is_computing():
    runner = FakeRunner(num_blocks=2048, max_rows=32)
    engine = make_engine(runner)
    long = submit(engine, prepared(tokens(200) + tokens(600, 1)))
    short = submit(engine, prepared(tokens(200) + [3] * 4))
    run_until(engine, lambda: is_done(short))
    assert not is_done(long)
    drain(engine)
    assert sum(runner.rows_per_step) == 800 + 4


@pytest.mark.parametrize(
    ("caching", "fields"),
    [
        (True, {}),
        (False, {}),
        (True, {"prompt_scoring": Sampling(num_logprobs=0), "reads_cache": False}),
    ],
)
def test_later_parts_of_a_request_do_not_compute_its_prompt_again(caching, fields):
    runner = roomy_runner()
    engine = make_engine(runner, enable_prefix_caching=caching)
    submit(engine, prepared([1], 1000))
    engine.step()
    wide = submit(engine, prepared(tokens(401), 5, n=100, **fields))
    run_until(engine, lambda: is_done(wide))
    num_stream_rows = engine.counters.steps
    assert sum(runner.rows_per_step) - num_stream_rows == 401 + 100 * 4 + 3  # Three later parts.
    assert engine.stats().cached_blocks == (25 if caching else 0)


def test_waiting_prompts_are_not_copied():
    prompt = tokens(8000)
    engine = make_engine(roomy_runner())
    tracemalloc.start()
    submit_call(engine, [prepared(prompt, n=2) for _ in range(100)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10 * 8 * len(prompt)
