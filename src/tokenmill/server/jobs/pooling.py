"""A job whose answer is numbers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokenmill.api.prepare import Task
from tokenmill.api.tasks.pool import Pool, Pooled
from tokenmill.pooling_params import PoolingParams
from tokenmill.server.jobs.job import Job, Outcome, TokenCounts


@dataclass(frozen=True, kw_only=True)
class PoolingJob(Job[PoolingParams, Pooled]):
    writer: Callable[[list[Pooled], TokenCounts], Iterable[bytes]]
    task: type[Task[PoolingParams, Pooled]] = Pool

    def write(self, outputs: list[Pooled], outcome: Outcome) -> Iterable[bytes]:
        return self.writer(outputs, outcome.counts)
