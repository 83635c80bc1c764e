"""A request whose answer is numbers, and its run on the engine."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.server.errors import renaming
from tokenmill.server.jobs.chunks import in_chunks
from tokenmill.server.jobs.job import Outcome, TokenCounts
from tokenmill.server.model import ServedModel

Write = Callable[[Sequence[Any], int], Iterable[bytes]]  # From the outputs and their tokens.


@dataclass(frozen=True)
class PoolingJob:
    model: ServedModel
    num_texts: int  # The most places that it takes in the engine's queue.
    compute: Callable[..., Awaitable[Sequence[Any]]]  # Takes `arrival_time`.
    write: Write
    wire_names: Mapping[str, str]  # The client's name for each field that the engine may blame.


class Pooling:
    """Like a `Generation`, but all is computed once it is open."""

    def __init__(self, job: PoolingJob, outputs: Sequence[Any]) -> None:
        num_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        self.outcome = Outcome(TokenCounts(prompt_tokens=num_tokens))
        self._pieces = job.write(outputs, num_tokens)

    @classmethod
    async def open(cls, job: PoolingJob, arrival_time: float | None = None) -> Self:
        """Cancelling this aborts all of the job's texts."""
        with renaming(job.wire_names):
            return cls(job, await job.compute(arrival_time=arrival_time))

    def whole(self) -> AsyncGenerator[bytes]:
        return in_chunks(self._pieces)

    def close(self) -> None:
        self._pieces = ()
