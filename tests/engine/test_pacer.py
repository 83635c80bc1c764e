"""How long steps take, on a clock that a model of the kernels moves."""

import itertools

import pytest

from tests.engine.helpers import is_done, lengths, prepared, tokens
from tests.sim.answers import drain, make_engine, run_until, submit
from tests.sim.fakes import FakeRunner
from tokenmill.engine.step import Drawn, Sampling

LIMIT = 0.25


class Timed(FakeRunner):
    """A row takes `row_seconds`, and more for its context and its logits. It computes nothing."""

    def __init__(self, row_seconds, doubling_position=2048, head_rows=0.5):
        super().__init__(4096, 16, max_rows=2048, row_seconds=row_seconds)
        self.seconds = []
        self.most_logprobs = 0
        self._doubling_position, self._head_rows = doubling_position, head_rows

    def run(self, step):
        rows = [position for chunk in step.chunks for position in range(chunk.start, chunk.end)]
        draws = [draw for chunk in step.chunks for draw in chunk.draws]
        num_heads = sum(len({draw.position for draw in chunk.draws}) for chunk in step.chunks)
        cost = len(rows) + sum(rows) / self._doubling_position + num_heads * self._head_rows
        self.seconds.append(cost * self.row_seconds)
        self.clock.now += self.seconds[-1]
        num_logprobs = sum(draw.sampling.num_logprobs or 0 for draw in draws)
        self.most_logprobs = max(self.most_logprobs, num_logprobs)
        return [Drawn(5, 0.0, 1, [])] * len(draws)


def start_stream(runner):
    engine = make_engine(runner)
    stream = submit(engine, prepared(tokens(20), max_tokens=5000))
    engine.step()
    runner.seconds.clear()
    return engine, stream


@pytest.mark.parametrize("head_rows", [0.1, 2])
@pytest.mark.parametrize("doubling_position", [2048, 30_000])
def test_a_stream_waits_less_than_the_limit_and_prefill_fills_most_of_it(
    doubling_position, head_rows
):
    runner = Timed(0.001, doubling_position, head_rows)
    engine, stream = start_stream(runner)
    scored = {"prompt_scoring": Sampling(num_logprobs=20)}
    for prompt, fields in (
        (tokens(6000), {}),
        (tokens(1500, 1), scored),
        (tokens(6000) + tokens(500, 2), {}),
        (tokens(6000), scored),
    ):
        request = submit(engine, prepared(prompt, **fields))
        run_until(engine, lambda request=request: is_done(request))
    assert max(runner.seconds) < 0.75 * LIMIT
    assert sum(runner.seconds) / len(runner.seconds) > 0.6 * LIMIT
    assert lengths(stream) == [1 + len(runner.seconds)]


def test_the_choices_of_a_wide_request_take_turns_beside_a_stream():
    runner = Timed(0.001)
    engine, stream = start_stream(runner)
    wide = submit(engine, prepared(tokens(6000, 1), max_tokens=12, n=127))
    run_until(engine, lambda: any(each.finish_reason for each in wide.recipient))
    assert min(lengths(wide)) >= 6  # Every choice is halfway when the first ends.
    run_until(engine, lambda: is_done(wide))
    assert max(runner.seconds) < LIMIT
    assert lengths(stream) == [1 + len(runner.seconds)]


def test_wide_requests_by_themselves_get_a_row_for_every_choice():
    engine = make_engine(Timed(0.01))
    wide = [submit(engine, prepared([seed], max_tokens=50, n=64)) for seed in (1, 2)]
    run_until(engine, lambda: engine.stats().running == 128)
    before = list(itertools.chain(*map(lengths, wide)))
    run_until(engine, lambda: lengths(wide[0])[0] > before[0])
    assert list(itertools.chain(*map(lengths, wide))) == [each + 1 for each in before]


@pytest.mark.parametrize(("priority", "is_paced"), [(-1, False), (0, True), (1, True)])
def test_a_wide_request_is_paced_only_for_a_stream_that_is_as_urgent(priority, is_paced):
    engine, _ = start_stream(Timed(0.01))
    wide = submit(engine, prepared([1], max_tokens=50, n=64, priority=priority))
    run_until(engine, lambda: min(lengths(wide)) > 0)
    before = sum(lengths(wide))
    run_until(engine, lambda: sum(lengths(wide)) > before)
    assert (sum(lengths(wide)) - before < 64) == is_paced


def test_a_step_reports_a_bounded_number_of_logprobs():
    runner = Timed(1e-7)
    engine = make_engine(runner)
    for seed in range(8):
        submit(engine, prepared(tokens(40, seed), prompt_scoring=Sampling(num_logprobs=49_152)))
    drain(engine)
    assert 200_000 < runner.most_logprobs <= 300_000


class WithNeighbors(Timed):
    """Waits for a step of each other model, as the native runtime makes it."""

    def run(self, step):
        self.neighbors.waited_seconds = sum(self.neighbors.others)
        self.clock.now += self.neighbors.waited_seconds
        return super().run(step)


@pytest.mark.parametrize("has_stream", [False, True])
@pytest.mark.parametrize(
    ("others", "expected"),
    [([0.001], 0.02), ([0.015], 0.03), ([0.08], 0.0875), ([0.5, 0.05], 0.0583), ([0.5, 0], 0.02)],
)
def test_beside_other_busy_models_a_step_takes_its_share(has_stream, others, expected):
    runner = WithNeighbors(0.0002)
    runner.neighbors.others = others
    engine = start_stream(runner)[0] if has_stream else make_engine(runner)
    request = submit(engine, prepared(tokens(6000)))
    run_until(engine, lambda: is_done(request))
    assert max(runner.seconds) <= 1.01 * expected
    assert min(runner.seconds[2:-1]) > 0.5 * expected  # The wait is not taken for slowness.
    assert engine.counters.run_seconds < 1.1 * sum(runner.seconds)
