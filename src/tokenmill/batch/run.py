"""Keeps the engine fed from the input, and writes each result as it comes."""

import asyncio
from collections.abc import Callable

from tokenmill.batch.answer import answer
from tokenmill.batch.input import BatchInput, BatchRequest
from tokenmill.batch.output import BatchOutput, BatchResult
from tokenmill.batch.provenance import Provenances
from tokenmill.batch.room import Room
from tokenmill.server.service import Service

MAX_OPEN_CHARACTERS = 32 * 2**20  # No line is started while the open ones hold this much.


async def answer_the_rest(
    service: Service,
    requests: BatchInput,
    output: BatchOutput,
    on_result: Callable[[], object],
    max_open_lines: int | None = None,
) -> None:
    """Only this task writes, so nothing can follow a line that a full disk cut short."""
    args = service.models[0].llm.args
    most_open = max_open_lines or 2 * args.max_num_seqs  # A line is ready when a sequence ends.
    room = Room(args.max_num_seqs + args.max_num_queued_reqs)
    provenances = Provenances(service)
    waiting = (pair for pair in enumerate(requests) if not output.has(pair[0]))
    running: dict[asyncio.Task[BatchResult | None], int] = {}  # With the size of each body.
    try:
        while True:
            while len(running) < most_open and sum(running.values()) < MAX_OPEN_CHARACTERS:
                if (pair := next(waiting, None)) is None:
                    break
                size = len(pair[1].body) if isinstance(pair[1], BatchRequest) else 0
                running[asyncio.create_task(answer(service, room, *pair))] = size
            if not running:
                return
            finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            # Results are written before a dead engine's error ends the batch.
            for task in sorted(finished, key=lambda task: task.exception() is not None):
                del running[task]
                if result := task.result():
                    output.append(result, None if result.error else provenances.of(result.body))
                    on_result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
