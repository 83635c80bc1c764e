"""Runs a job on the engine. Nothing here knows of sockets or of any one API."""

import asyncio
import contextlib
from typing import Self

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.api.stream import RequestStream
from tokenmill.outputs import RequestOutput
from tokenmill.server.errors import renaming
from tokenmill.server.jobs.job import Job, Tally
from tokenmill.server.jobs.transcript import Transcript

# Spelling more tokens than this, with their logprobs, would hold up other streams.
_MAX_TOKENS_ON_LOOP = 256


class Generation:
    """Owns a job's requests in the engine. Whoever opens one must close it."""

    def __init__(self, job: Job, streams: list[RequestStream]) -> None:
        self._writer = job.writer
        self._streams = streams
        self._num_unfinished = len(streams)
        self._transcript = Transcript(job)
        self._merger = _Merger(streams) if len(streams) > 1 else None

    @classmethod
    async def open(cls, llm: AsyncLLM, job: Job, arrival_time: float | None = None) -> Self:
        """Admits all of the job's prompts, or raises and admits none."""
        with renaming(job.wire_names):
            streams = await llm.open_many(
                job.prompts,
                job.params,
                job.label,
                job.priority,
                score_only=job.score_only,
                tokenization_kwargs=job.tokenization,
                arrival_time=arrival_time,
            )
        return cls(job, streams)

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished

    @property
    def tally(self) -> Tally:
        return self._transcript.tally

    async def next_events(self) -> bytes:
        """Waits for the next output. The engine merges the ones that a slow reader has missed."""
        prompt_index, output = await self._next_output()
        if self._transcript.size_of(prompt_index, output) <= _MAX_TOKENS_ON_LOOP:
            return self._spell_events(prompt_index, output)
        return await asyncio.to_thread(self._spell_events, prompt_index, output)

    async def whole(self) -> bytes:
        """Waits for the end of a job that is not streamed."""
        outputs = [await self._next_output() for _ in self._streams]
        return await asyncio.to_thread(self._spell_whole, outputs)

    def close(self) -> None:
        """Aborts what is unfinished. It is synchronous, so a cancelled task can still do it."""
        if self._merger:
            self._merger.close()
        for stream in self._streams:
            stream.close()

    async def _next_output(self) -> tuple[int, RequestOutput]:
        if self._merger:
            prompt_index, output = await self._merger.next_output()
        else:
            prompt_index, output = 0, await anext(self._streams[0])
        self._num_unfinished -= output.finished
        return prompt_index, output

    def _spell_events(self, prompt_index: int, output: RequestOutput) -> bytes:
        advances = self._transcript.absorb(prompt_index, output)
        return b"".join([self._writer.events(advance, self.tally) for advance in advances])

    def _spell_whole(self, outputs: list[tuple[int, RequestOutput]]) -> bytes:
        choices = [advance for output in outputs for advance in self._transcript.absorb(*output)]
        return self._writer.whole(sorted(choices, key=lambda choice: choice.index), self.tally)


async def complete(llm: AsyncLLM, job: Job, arrival_time: float | None = None) -> bytes:
    """The reply to a job that is not streamed. Cancelling this aborts the job."""
    with contextlib.closing(await Generation.open(llm, job, arrival_time)) as generation:
        return await generation.whole()


class _Merger:
    """The outputs of several streams as they come, with at most one in hand for each."""

    def __init__(self, streams: list[RequestStream]) -> None:
        self._ready: asyncio.Queue[tuple[int, RequestOutput] | Exception] = asyncio.Queue(1)
        self._pumps = [asyncio.create_task(self._pump(*entry)) for entry in enumerate(streams)]

    async def next_output(self) -> tuple[int, RequestOutput]:
        ready = await self._ready.get()
        if isinstance(ready, Exception):
            raise ready
        return ready

    def close(self) -> None:
        for pump in self._pumps:
            pump.cancel()

    async def _pump(self, prompt_index: int, stream: RequestStream) -> None:
        try:
            async for output in stream:
                await self._ready.put((prompt_index, output))
        except Exception as error:
            await self._ready.put(error)
