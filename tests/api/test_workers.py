"""Work outside the engine is counted, ends with its caller, and never holds up the exit."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest

from tests.api.helpers import PATIENCE, greedy, in_a_loop, last, until
from tokenmill.api.metrics import EngineMetrics
from tokenmill.api.workers import Lane, Workers
from tokenmill.exceptions import EngineDeadError, RequestFailedError
from tokenmill.utils.cancellation import check_cancelled

LEAVING_SCRIPT = """
import asyncio, threading
from tokenmill.api.workers import Lane, Workers

async def main():
    started = threading.Event()
    asyncio.create_task(Workers().run(Lane.BULK, lambda: started.set() or threading.Event().wait()))
    await asyncio.to_thread(started.wait)

asyncio.run(main())
"""


@in_a_loop
async def test_work_is_counted_until_its_caller_leaves_and_then_stops(make_async_llm):
    llm, started = make_async_llm(), []
    registry = EngineMetrics(llm, "m").registry

    def gauges():
        labels = {"model_name": "m", "engine": "0"}
        names = ("tokenmill:preparing_requests", "vllm:num_requests_waiting")
        return [registry.get_sample_value(name, labels) for name in names]

    def endless():
        started.append(None)
        while True:
            check_cancelled()
            time.sleep(0.001)

    callers = [asyncio.create_task(llm.workers.run(Lane.BULK, endless)) for _ in range(5)]
    await until(lambda: len(started) == 2)
    assert gauges() == [5, 5]
    assert (await last(llm.generate("Hi", greedy(), "plain"))).finished
    for caller in reversed(callers):
        caller.cancel()
    await until(lambda: gauges() == [0, 0])
    assert await llm.workers.run(Lane.BULK, len, started) == 2


@in_a_loop
async def test_a_shutdown_answers_callers_whose_work_cannot_be_interrupted(make_async_llm):
    llm, release = make_async_llm(), threading.Event()
    callers = [
        asyncio.create_task(llm.workers.run(lane, release.wait, PATIENCE))
        for lane in (Lane.REPLY, *[Lane.GRAMMAR] * 3)
    ]
    await until(lambda: llm.stats().preparing == 3)
    llm.shutdown()
    for caller in callers[1:]:
        with pytest.raises(EngineDeadError):
            await caller
    release.set()
    assert await callers[0]  # An answer that is ready is still written.


def test_stuck_work_does_not_hold_up_the_exit():
    subprocess.run([sys.executable, "-c", LEAVING_SCRIPT], check=True, timeout=PATIENCE)


@pytest.mark.parametrize("failure", [MemoryError, type("PanicException", (BaseException,), {})])
@in_a_loop
async def test_a_failure_of_ours_is_logged_and_not_quoted(failure, caplog):
    def fail():
        raise failure("secret")

    workers = Workers()
    with pytest.raises(RequestFailedError) as caught:
        await workers.run(Lane.PLAIN, fail)
    assert "secret" not in str(caught.value)
    assert "Traceback" in caplog.text and "secret" in caplog.text
    assert await workers.run(Lane.PLAIN, int, "7") == 7


@in_a_loop
async def test_a_refused_body_is_freed_without_the_garbage_collector():
    body = set()
    reference = weakref.ref(body)
    gc.disable()
    try:
        try:
            await Workers().run(Lane.PLAIN, lambda body: int("refused"), body)
        except ValueError:
            del body
        await until(lambda: reference() is None)
    finally:
        gc.enable()
