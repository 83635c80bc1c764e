"""Runs a job on the engine. Nothing here knows of sockets or of any one API."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator, Sequence
from http import HTTPStatus
from typing import Any, Self

from tokenmill.api.stream import RequestStream
from tokenmill.outputs import RequestOutput
from tokenmill.server.errors import ApiError, renaming
from tokenmill.server.jobs.chunks import in_chunks
from tokenmill.server.jobs.job import Job, Outcome, TokenCounts
from tokenmill.server.jobs.pooling import Pooling, PoolingJob
from tokenmill.server.jobs.transcript import Transcript
from tokenmill.server.limits import MAX_HELD_REPLY_BYTES


class Generation:
    """Owns a job's requests in the engine. Whoever opens one must close it.

    The reply comes in chunks that are serialized as they are asked for. So it costs little memory
    however often it repeats a prompt, and the work stops when its reader does.
    """

    def __init__(self, job: Job, streams: list[RequestStream], max_model_len: int) -> None:
        self._job = job
        self._streams = streams
        self._prompts = _Prompts(streams)
        self._num_unfinished = len(streams)
        self._transcript = Transcript(job, [s.packed_prompt for s in streams], max_model_len)
        self._merger = _Merger(streams) if len(streams) > 1 else None
        self.outcome = Outcome(self._transcript.counts)

    @classmethod
    async def open(cls, job: Job, arrival_time: float | None = None) -> Self:
        """Queues all of the job's prompts, or raises and queues none."""
        llm = job.model.llm
        with renaming(job.wire_names):
            streams = await llm.submit(job.submissions, arrival_time)
        # The engine has its own copy of each prompt now.
        job.submissions[:] = [dataclasses.replace(each, prompt="") for each in job.submissions]
        return cls(job, streams, llm.model_config.max_model_len)

    @property
    def counts(self) -> TokenCounts:
        return self._transcript.counts

    async def events(self, keep_alive_seconds: float | None) -> AsyncGenerator[bytes]:
        """A stream up to its closing events. The engine merges outputs for a slow reader."""
        writer, loop = self._job.writer, asyncio.get_running_loop()
        pieces = writer.start(self._prompts, self.counts)
        last_sent = loop.time()
        while True:
            async for chunk in in_chunks(pieces):
                yield chunk
                last_sent = loop.time()
            if not self._num_unfinished:
                return
            try:
                deadline = last_sent + keep_alive_seconds if keep_alive_seconds else None
                async with asyncio.timeout_at(deadline):
                    pieces = self._serialize_events(*await self._next_output())
            except TimeoutError:
                pieces = [writer.keep_alive()]

    async def whole(self) -> AsyncGenerator[bytes]:
        """The body of a job that is not streamed. A job that fails raises before any chunk."""
        outputs = [await self._next_output() for _ in self._streams]
        async for chunk in in_chunks(self._serialize_whole(outputs)):
            yield chunk

    def close(self) -> None:
        """Aborts what is unfinished. It is synchronous, so a cancelled task can still do it."""
        if self._merger:
            self._merger.close()
        for stream in self._streams:
            stream.close()

    async def _next_output(self) -> tuple[int, RequestOutput]:
        with renaming(self._job.wire_names):
            if self._merger:
                prompt_index, output = await self._merger.next_output()
            else:
                prompt_index, output = 0, await anext(self._streams[0])
        self._num_unfinished -= output.finished
        if output.metrics and (first := output.metrics.first_token_ts):
            self.outcome.first_token_time = min(first, self.outcome.first_token_time or first)
        return prompt_index, output

    def _serialize_events(self, prompt_index: int, output: RequestOutput) -> Iterator[bytes]:
        self.outcome.has_output = True
        for progress in self._transcript.absorb(prompt_index, output):
            yield from self._job.writer.events(progress, self.counts)

    def _serialize_whole(self, outputs: list[tuple[int, RequestOutput]]) -> Iterator[bytes]:
        self.outcome.has_output = True
        choices = []
        for output in outputs:
            for choice in self._transcript.absorb(*output):
                choices.append(choice)
                yield b""  # Parsing thousands of choices takes a while, so it takes turns too.
        choices.sort(key=lambda choice: choice.index)
        yield from self._job.writer.whole(choices, self.counts)


async def open_job(
    job: Job | PoolingJob, arrival_time: float | None = None
) -> Generation | Pooling:
    if isinstance(job, PoolingJob):
        return await Pooling.open(job, arrival_time)
    return await Generation.open(job, arrival_time)


async def complete(job: Job | PoolingJob) -> bytes:
    """The reply to a job that is not streamed, in one piece. Cancelling this aborts the job."""
    body = bytearray()
    with contextlib.closing(await open_job(job)) as run:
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


class _Prompts(Sequence[list[int]]):
    """Makes a list of a prompt's ids only for a writer that asks for it."""

    def __init__(self, streams: list[RequestStream]) -> None:
        self._streams = streams

    def __len__(self) -> int:
        return len(self._streams)

    def __getitem__(self, index: Any) -> Any:
        return list(self._streams[index].packed_prompt)


class _Merger:
    """The outputs of several streams as they come, with at most one in hand for each."""

    def __init__(self, streams: list[RequestStream]) -> None:
        self._ready: asyncio.Queue[tuple[int, RequestOutput] | Exception] = asyncio.Queue(1)
        self._pumps = [asyncio.create_task(self._pump(*entry)) for entry in enumerate(streams)]

    async def next_output(self) -> tuple[int, RequestOutput]:
        ready = await self._ready.get()
        if isinstance(ready, Exception):
            try:
                raise ready
            finally:
                del ready  # Its traceback holds this frame.
        return ready

    def close(self) -> None:
        """Keeps no task and no error, since their tracebacks would form cycles with it."""
        while self._pumps:
            self._pumps.pop().cancel()
        while not self._ready.empty():
            self._ready.get_nowait()

    async def _pump(self, prompt_index: int, stream: RequestStream) -> None:
        try:
            async for output in stream:
                await self._ready.put((prompt_index, output))
        except Exception as error:
            await self._ready.put(error)
