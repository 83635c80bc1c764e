"""A job that generates, whose reply may be a stream of events."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass

from tokenmill.api.prepare import Task
from tokenmill.api.tasks.generate import Generate
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.server.errors import renaming
from tokenmill.server.jobs.chunks import in_chunks
from tokenmill.server.jobs.job import Job, Outcome, Writer
from tokenmill.server.jobs.run import Run
from tokenmill.server.jobs.transcript import Transcript
from tokenmill.text.dialect import Turn


@dataclass(frozen=True, kw_only=True)
class GenerationJob(Job[SamplingParams, RequestOutput]):
    writer: Writer
    turns: Sequence[Turn] = ()  # For a chat, how to parse the reply to each prompt.
    task: type[Task[SamplingParams, RequestOutput]] = Generate

    @property
    def params(self) -> SamplingParams:
        """The first prompt's. Those of the others differ at most in how a thought is handled."""
        return self.submissions[0].params

    @property
    def is_streamed(self) -> bool:
        return self.params.output_kind is RequestOutputKind.DELTA

    def write(self, outputs: list[RequestOutput], outcome: Outcome) -> Iterator[bytes]:
        transcript, choices = self._transcript(outcome), []
        for index, output in enumerate(outputs):
            for choice in transcript.absorb(index, output):
                choices.append(choice)
                yield b""  # Parsing thousands of choices takes a while, so the loop may run.
        yield from self.writer.whole(choices, outcome.counts)

    async def events(
        self, run: Run[RequestOutput], keep_alive_seconds: float | None
    ) -> AsyncGenerator[bytes]:
        """A stream up to its closing events. The engine merges outputs for a slow reader."""
        writer, counts, loop = self.writer, run.outcome.counts, asyncio.get_running_loop()
        transcript, num_unfinished = self._transcript(run.outcome), len(self.submissions)
        pieces = writer.start(run.streams.prompts, counts)
        last_sent = loop.time()
        while True:
            async for chunk in in_chunks(pieces):
                yield chunk
                last_sent = loop.time()
            if not num_unfinished:
                return
            try:
                deadline = last_sent + keep_alive_seconds if keep_alive_seconds else None
                async with asyncio.timeout_at(deadline):
                    with renaming(self.wire_names):
                        index, output = await run.streams.next_output()
            except TimeoutError:
                pieces = [writer.keep_alive()]
                continue
            num_unfinished -= output.finished
            gains = transcript.absorb(index, output)
            pieces = (piece for progress in gains for piece in writer.events(progress, counts))

    def _transcript(self, outcome: Outcome) -> Transcript:
        context = self.model.llm.model_config.max_model_len
        return Transcript(self.params, self.turns, context, outcome)
