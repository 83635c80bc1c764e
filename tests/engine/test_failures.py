"""What a request's failure looks like. The simulator checks that it harms no other."""

import functools

import pytest

from tests.engine.helpers import lengths, prepared, tokens
from tests.sim.answers import drain, make_engine, run_until, submit
from tests.sim.fakes import Allowance, FakeDetokenizer, FakeRunner
from tests.support.audit import audit
from tokenmill.engine.records import Ledger
from tokenmill.engine.step import NOT_FINITE, Sampling
from tokenmill.exceptions import GenerationError

DOOMED = tokens(30, seed=9)


class Failing(FakeRunner):
    """Fails in `fault`'s way once the doomed prompt's sequence has reached `position`."""

    def __init__(self, fault, position):
        super().__init__()
        self.fault, self._position = fault, position

    def _draw(self, chunk, draw):
        drawn = super()._draw(chunk, draw)
        if self.fault is None or chunk.tokens[:30] != DOOMED or draw.position < self._position:
            return drawn
        if self.fault is MemoryError:
            raise MemoryError("a secret")
        return drawn._replace(token=NOT_FINITE)


def answers_alone(request):
    engine = make_engine(FakeRunner())
    alone = submit(engine, request.prepared)
    drain(engine)
    return alone.recipient


@pytest.mark.parametrize("position", [3, 29, 33])
@pytest.mark.parametrize(
    ("fault", "message"), [(MemoryError, "not enough memory"), (NOT_FINITE, "not finite")]
)
def test_a_request_that_fails_in_the_runner_ends_alone(fault, message, position):
    runner = Failing(fault, position)
    engine = make_engine(runner, max_num_seqs=4)
    scored = Sampling(num_logprobs=0)
    beside = submit(engine, prepared(tokens(9), 20, seed=1, sampling=scored))
    doomed = submit(engine, prepared(DOOMED, 20, n=5, prompt_scoring=scored))
    drain(engine)

    (error,) = {answer.error for answer in doomed.recipient}
    assert {answer.finish_reason for answer in doomed.recipient} == {"error"}
    assert isinstance(error, GenerationError) and message in str(error)
    assert "secret" not in str(error)
    if fault is MemoryError:
        assert "Traceback" in error.__notes__[0] and "a secret" in error.__notes__[0]
    assert engine.counters.corrupted_requests == (fault == NOT_FINITE)
    assert beside.recipient == answers_alone(beside)
    assert audit(engine) == Ledger()

    runner.fault = None
    again = submit(engine, prepared(DOOMED, 20, seed=1, sampling=scored))
    drain(engine)
    assert again.recipient == answers_alone(again)


def test_an_overflow_after_a_drafted_token_counts_only_if_that_token_is_drawn():
    class Drafts(FakeRunner):
        def run(self, step):
            (chunk,), results = step.chunks, super().run(step)
            for index, draw in enumerate(chunk.draws[1:], 1):
                if chunk.tokens[draw.position] != results[index - 1].token:
                    results[index] = results[index]._replace(token=NOT_FINITE)
            return results

    engine = make_engine(Drafts(), max_draft_tokens=4, min_draft_match=1)
    request = submit(engine, prepared(DOOMED, 200, seed=1))
    drain(engine)
    assert engine.counters.draft_tokens > engine.counters.accepted_draft_tokens
    assert request.recipient == answers_alone(request)


def test_a_step_that_is_too_large_only_as_a_whole_fails_nobody():
    class Small(FakeRunner):
        def run(self, step):
            if len(step.chunks) > 2:
                raise MemoryError
            return super().run(step)

    engine = make_engine(Small())
    requests = [submit(engine, prepared(tokens(10), 9, n=2, seed=seed)) for seed in range(3)]
    drain(engine)
    assert [each.recipient for each in requests] == list(map(answers_alone, requests))


def test_a_detokenizer_that_fails_during_an_abort_does_not_stop_the_abort():
    memory = Allowance()
    engine = make_engine(FakeRunner())
    detokenizer = functools.partial(FakeDetokenizer, None, memory)
    request = submit(engine, prepared(tokens(9), 20, n=2, make_detokenizer=detokenizer))
    run_until(engine, lambda: lengths(request) == [3, 3])
    memory.num_uses = 0
    engine.abort(request)
    drain(engine)
    assert [answer.finish_reason for answer in request.recipient] == ["abort"] * 2
    assert audit(engine) == Ledger()
