"""One request fails in the engine, and the server goes on."""

import pytest

from tests.server.replies import GREEDY, answer
from tokenmill.engine.step import NOT_FINITE

DOOMED = [101, 102, 103]


def run_out_of_memory(results):
    raise MemoryError("a secret")


def overflow(results):
    return [each._replace(token=NOT_FINITE) for each in results]


@pytest.mark.parametrize(
    ("fault", "message"), [(run_out_of_memory, "not enough memory"), (overflow, "not finite")]
)
def test_its_client_gets_a_500_and_the_one_beside_it_its_answer(
    server, monkeypatch, fault, message
):
    run = server.runner.run

    def faulty(step):
        results, spoilt = iter(run(step)), []
        for chunk in step.chunks:
            own = [next(results) for _ in chunk.draws]
            spoilt += fault(own) if chunk.tokens[:3] == DOOMED and chunk.end > 5 else own
        return spoilt

    alone = answer(server.complete("Beside", max_tokens=12, logprobs=1, **GREEDY))
    num_corrupted = server.metrics()["vllm:corrupted_requests_total"]
    monkeypatch.setattr(server.runner, "run", faulty)
    server.runner.hold()
    beside = server.complete("Beside", max_tokens=12, logprobs=1, **GREEDY)
    doomed = server.complete(DOOMED, max_tokens=12, **GREEDY)
    server.wait_for_requests(2)
    server.runner.release()
    error = doomed.json(500)["error"]["message"]
    assert message in error and "secret" not in error
    assert answer(beside) == alone
    assert server.metrics()["vllm:corrupted_requests_total"] - num_corrupted == (fault is overflow)
