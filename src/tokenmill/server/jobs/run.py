"""Runs a job of any kind on the engine. Nothing here knows of sockets or of any one API."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Any, Generic, Self

from tokenmill.api.collector import Output
from tokenmill.api.stream import MergedStreams
from tokenmill.server.errors import ApiError, renaming
from tokenmill.server.jobs.chunks import in_chunks
from tokenmill.server.jobs.job import Job, Outcome, TokenCounts
from tokenmill.server.limits import MAX_HELD_REPLY_BYTES


class Run(Generic[Output]):
    """Owns a job's requests in the engine. Whoever opens one must close it.

    The reply comes in chunks that are serialized as they are asked for. So it costs little memory
    however often it repeats a prompt, and the work stops when its reader does.
    """

    def __init__(self, job: Job[Any, Output], streams: MergedStreams[Output]) -> None:
        self._job = job
        self.streams = streams
        self.outcome = Outcome(TokenCounts(prompt_tokens=sum(map(len, streams.prompts))))

    @classmethod
    async def open(cls, job: Job[Any, Output], arrival_time: float | None = None) -> Self:
        """Queues all of the job's prompts, or raises and queues none."""
        with renaming(job.wire_names):
            streams = await job.model.llm.submit(job.task, job.submissions, arrival_time)
        # The engine has its own copy of each prompt now.
        job.submissions[:] = [dataclasses.replace(each, prompt="") for each in job.submissions]
        return cls(job, MergedStreams(streams))

    async def whole(self) -> AsyncGenerator[bytes]:
        """The body of a job that is not streamed. A job that fails raises before any chunk."""
        with renaming(self._job.wire_names):
            outputs = await self.streams.only_outputs()
        async for chunk in in_chunks(self._job.write(outputs, self.outcome)):
            yield chunk

    def close(self) -> None:
        """Aborts what is unfinished. It is synchronous, so a cancelled task can still do it."""
        self.streams.close()


async def complete(job: Job[Any, Any]) -> bytes:
    """The reply to a job that is not streamed, in one piece. Cancelling this aborts the job."""
    body = bytearray()
    with contextlib.closing(await Run.open(job)) as run:
        async with contextlib.aclosing(run.whole()) as chunks:
            async for chunk in chunks:
                body += chunk
                check_held_size(len(body))
    return bytes(body)


def check_held_size(num_bytes: int) -> None:
    """For those who must hold a reply, because they cannot pass it on as it is made."""
    if num_bytes > MAX_HELD_REPLY_BYTES:
        raise ApiError(
            HTTPStatus.BAD_REQUEST,
            f"The reply is larger than {MAX_HELD_REPLY_BYTES:,} bytes, the limit in a batch file "
            "and behind replicas. Ask for fewer prompts, choices or logprobs.",
        )
