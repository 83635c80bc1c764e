"""What the scheduler spends, and in which order. The simulator checks what it answers."""

import pytest

from tests.engine.helpers import prepared, tokens
from tests.sim.answers import deliver, drain, make_engine, run_until, submit
from tests.sim.fakes import FakeRunner
from tests.support.audit import audit
from tokenmill.engine.records import Ledger
from tokenmill.engine.step import Sampling


@pytest.mark.parametrize("max_rows", [7, 64, 1024])
def test_requests_that_arrive_together_compute_a_shared_prefix_once(max_rows):
    runner = FakeRunner(max_rows=max_rows)
    engine = make_engine(runner)
    requests = [submit(engine, prepared([*tokens(100), own, own])) for own in range(6)]
    drain(engine)
    assert sum(runner.rows_per_step) == 100 + 6 * 2
    assert [request.num_cached_tokens for request in requests] == [0] + [100] * 5
    assert [request.num_cache_creation_tokens for request in requests] == [100] + [0] * 5


@pytest.mark.parametrize("caching", [True, False])
def test_choices_share_one_prefill_and_its_blocks(caching):
    runner = FakeRunner()
    engine = make_engine(runner, enable_prefix_caching=caching)
    request = submit(engine, prepared(tokens(101), max_tokens=3, n=8))
    run_until(engine, lambda: len(request.recipient[7].token_ids) == 2)
    assert audit(engine) == Ledger(requests=1, sequences=8, kv_blocks=25 + 8)
    drain(engine)
    assert sum(runner.rows_per_step) == 101 + 8 * 2
    assert engine.counters.prompt_tokens == 101


def test_the_ledger_is_right_during_a_step_too():
    engine, seen = make_engine(FakeRunner(max_rows=8)), []
    submit(engine, prepared(tokens(20), max_tokens=3, n=3))
    while engine.requests:
        engine.step(before_run=lambda: seen.append(engine.ledger().sequences))
    assert seen == [3] * 5


def test_more_choices_than_slots_or_blocks_all_finish():
    engine = make_engine(FakeRunner(num_blocks=12), max_num_seqs=4)
    request = submit(engine, prepared(tokens(21), max_tokens=20, n=50))
    assert engine.stats().waiting == 50
    assert request.num_started == 1  # The others are not made yet.
    drain(engine)
    assert [len(answer.token_ids) for answer in request.recipient] == [20] * 50
    assert engine.counters.preemptions > 0


def test_a_lower_priority_number_goes_first_and_equals_go_by_arrival():
    engine = make_engine(FakeRunner(), max_num_seqs=1)
    requests = [submit(engine, prepared(tokens(9), priority=each)) for each in (1, 0, -5, 0)]
    drain(engine)
    order = sorted(range(4), key=lambda index: requests[index].first_token_time)
    assert order == [2, 1, 3, 0]


def test_an_urgent_prompt_overtakes_one_that_is_under_way():
    engine = make_engine(FakeRunner(max_rows=16))
    slow = submit(engine, prepared(tokens(400)))
    engine.step()
    urgent = submit(engine, prepared(tokens(10, seed=1), priority=-1))
    engine.step()
    assert urgent.prompt_done and not slow.prompt_done


def test_the_last_in_rank_is_the_one_preempted():
    engine = make_engine(FakeRunner(num_blocks=12))
    early = submit(engine, prepared(tokens(8), max_tokens=40))
    engine.step()
    submit(engine, prepared(tokens(8, seed=1), max_tokens=40, priority=-1))
    run_until(engine, lambda: engine.counters.preemptions)
    assert not early.num_running and engine.stats().running == 1
    drain(engine)
    assert engine.counters.preemptions == 1  # It does not come back only to be thrown out again.


def test_scoring_a_prompt_bypasses_the_cache():
    engine = make_engine(FakeRunner())
    submit(engine, prepared(tokens(40)))
    scored = submit(engine, prepared(tokens(40), 0, prompt_scoring=Sampling(num_logprobs=0), n=2))
    drain(engine)
    assert [drawn.token for drawn in scored.prompt_scores] == tokens(40)[1:]
    assert [(each.token_ids, each.finish_reason) for each in scored.recipient] == [
        ([], "length")
    ] * 2


def step_seconds(runner, first_step=0):
    return [rows * runner.row_seconds for rows in runner.rows_per_step[first_step:]]


@pytest.mark.parametrize("row_seconds", [0.0005, 0.002, 0.01])
def test_a_long_prompt_holds_up_a_running_stream_for_under_a_quarter_of_a_second(row_seconds):
    runner = FakeRunner(1024, 16, max_rows=2048, row_seconds=row_seconds)
    engine = make_engine(runner)
    stream = submit(engine, prepared(tokens(20), max_tokens=500))
    engine.step()
    long = submit(engine, prepared(tokens(2000, seed=1)))
    run_until(engine, lambda: long.prompt_done)
    assert 0.15 < max(step_seconds(runner, first_step=1)) < 0.25
    assert len(stream.recipient[0].token_ids) == len(runner.rows_per_step)


def test_a_prompt_alone_is_read_in_steps_of_about_a_second():
    runner = FakeRunner(1024, 16, max_rows=2048, row_seconds=0.005)
    engine = make_engine(runner)
    submit(engine, prepared(tokens(3000)))
    drain(engine)
    assert all(0.8 < seconds <= 1.0 for seconds in step_seconds(runner, first_step=1)[:-1])


@pytest.mark.parametrize("doubling_position", [2048, 30_000])
def test_steps_keep_their_length_as_rows_get_slower_and_faster_again(doubling_position):
    class Attending(FakeRunner):
        def run(self, step):
            rows = [position for chunk in step.chunks for position in range(chunk.start, chunk.end)]
            self.row_seconds = 0.001 * (1 + sum(rows) / len(rows) / doubling_position)
            seconds.append(len(rows) * self.row_seconds)
            return super().run(step)

    seconds = []
    engine = make_engine(Attending(2048, 16, max_rows=2048))
    for prompt in (tokens(8000), tokens(1500, seed=1), tokens(8000) + tokens(1500, seed=2)):
        submit(engine, prepared(prompt))
        drain(engine)
    assert 0.9 < max(seconds) < 1.01


def test_steps_shrink_at_once_when_the_machine_slows():
    runner = FakeRunner(1024, 16, max_rows=2048, row_seconds=0.002)
    engine = make_engine(runner)
    submit(engine, prepared(tokens(4000)))
    run_until(engine, lambda: len(runner.rows_per_step) == 3)
    runner.row_seconds *= 5
    drain(engine)
    assert max(step_seconds(runner, first_step=4)) <= 1.0


def test_prompts_advance_even_if_decoding_alone_overruns_the_step():
    engine = make_engine(FakeRunner(row_seconds=10.0))
    submit(engine, prepared(tokens(30), max_tokens=100))
    engine.step()
    newcomer = submit(engine, prepared(tokens(64, seed=1)))
    for _ in range(4):
        engine.step()
    assert newcomer.prompt_done


class Records:
    def __init__(self):
        self.steps, self.endings = [], []
        self.on_step, self.on_finish = self.steps.append, self.endings.append


def test_observers_get_true_times_and_none_for_what_never_happened():
    runner = FakeRunner(free_rows=1, row_seconds=1.0)
    engine = make_engine(runner, max_num_seqs=2)
    engine.reporter.observers.append(records := Records())
    submit(engine, prepared(tokens(5), max_tokens=2, n=2))
    queued = submit(engine, prepared(tokens(5), priority=1))
    engine.step()
    runner.clock.now += 0.5
    engine.abort(queued)
    drain(engine)
    runner.clock.now += 60
    submit(engine, prepared(tokens(1)))
    drain(engine)

    first, second, after_idling = records.steps
    assert (first.num_rows, first.run_seconds, first.first_token_latencies) == (5, 5, [5, 5])
    assert (second.gap_seconds, second.inter_token_latencies) == (0.5, [2.5, 2.5])
    assert after_idling.gap_seconds is None
    aborted, one, two, _ = records.endings
    assert (aborted.finish_reason, aborted.finish_time) == ("abort", 5.5)
    assert aborted.scheduled_time is aborted.first_token_time is None
    assert (one.scheduled_time, one.first_token_time, one.last_token_time) == (0, 5, 7.5)
    assert (one.max_num_generation_tokens, two.max_num_generation_tokens) == (None, 2)


@pytest.mark.parametrize(("interval", "sizes"), [(1, [1] * 8), (3, [1, 3, 3, 1]), (None, [8])])
def test_updates_come_at_the_interval_asked_for(interval, sizes):
    engine = make_engine(FakeRunner())
    submit(engine, prepared(tokens(5), max_tokens=8, update_interval=interval))
    while engine.requests:
        engine.step()
    assert [len(update.token_ids) for update in engine.take_updates()] == sizes


def test_unseeded_requests_follow_the_engines_seed():
    def answers(seed):
        engine = make_engine(FakeRunner(), seed=seed)
        requests = [submit(engine, prepared([1, 2, 3], max_tokens=20)) for _ in range(2)]
        drain(engine)
        deliver(engine)
        return [request.recipient[0].token_ids for request in requests]

    first, second = answers(0)
    assert first != second
    assert answers(0) == [first, second] != answers(1)
