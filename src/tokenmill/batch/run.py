"""Keeps the engine fed from the input, and writes each result as it comes."""

import asyncio
import itertools
from collections.abc import Callable

from tokenmill.batch.answer import answer
from tokenmill.batch.input import BatchInput
from tokenmill.batch.output import BatchOutput, Result
from tokenmill.server.service import Service


async def answer_the_rest(
    service: Service, requests: BatchInput, output: BatchOutput, on_result: Callable[[], object]
) -> None:
    """Only this task writes, so nothing can follow a line that a full disk cut short."""
    most_open = 2 * service.llm.args.max_num_seqs  # A successor is ready when a sequence ends.
    waiting = (pair for pair in enumerate(requests) if not output.has(pair[0]))
    running: set[asyncio.Task[Result]] = set()
    try:
        while True:
            for position, entry in itertools.islice(waiting, most_open - len(running)):
                running.add(asyncio.create_task(answer(service, position, entry)))
            if not running:
                return
            finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                running.remove(task)
                output.append(task.result())
                on_result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
