"""Work outside the engine is counted, ends with its caller, and never holds up the exit."""

import _thread
import asyncio
import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest

from tests.api.helpers import PATIENCE, greedy, in_a_loop, last, until
from tokenmill import SamplingParams
from tokenmill.api import workers as workers_module
from tokenmill.api.metrics import EngineMetrics
from tokenmill.api.workers import BULK_SIZE, Lane, Workers
from tokenmill.exceptions import EngineDeadError, QueueFullError, RequestFailedError
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.utils.caller import calling_with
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
        for lane in [Lane.GRAMMAR] * 3
    ]
    await until(lambda: llm.stats().preparing == 3)
    llm.shutdown()
    for caller in callers:
        with pytest.raises(EngineDeadError):
            await caller
    release.set()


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


def wait_for(release):
    while not release.wait(0.001):
        check_cancelled()


@pytest.mark.parametrize("slow", ["a" * 3000, "a"], ids=["large", "smaller than the quick one"])
@in_a_loop
async def test_a_quick_grammar_passes_twelve_slow_ones(make_async_llm, monkeypatch, slow):
    llm, release, compile_ = make_async_llm(), threading.Event(), GrammarCompiler.compile

    def compile_slowly(self, **fields):
        if fields["regex"]:
            wait_for(release)
        return compile_(self, **fields)

    def ask(**constraint):
        params = SamplingParams(
            max_tokens=2, structured_outputs=StructuredOutputsParams(**constraint)
        )
        return asyncio.create_task(last(llm.generate("Hi", params, "id")))

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    monkeypatch.setattr(workers_module, "_EXPRESS_SECONDS", 0.1)
    waiting = [ask(regex=slow) for _ in range(12)]
    await until(lambda: llm.stats().preparing == 12)
    assert (await ask(choice=["y", "n"])).outputs[0].text in ("y", "n")
    assert not any(each.done() for each in waiting)
    release.set()
    assert all(output.outputs[0].text.startswith("a") for output in await asyncio.gather(*waiting))


async def order_of(tasks):
    """The order in which one thread takes tasks, given as (name, key, size), that all wait."""
    workers, order, gates = Workers(), [], [threading.Event() for _ in range(2)]
    started, calls = [], []
    for gate in gates:
        hold = workers.run(Lane.BULK, lambda gate=gate: started.append(None) or gate.wait(PATIENCE))
        calls.append(asyncio.create_task(hold))
    await until(lambda: len(started) == 2)
    for name, key, size in tasks:
        with calling_with(key):
            calls.append(asyncio.create_task(workers.run(Lane.BULK, order.append, name, size=size)))
    await until(lambda: workers.num_preparing == len(calls))
    gates[0].set()
    await asyncio.gather(*calls[2:])
    gates[1].set()
    await asyncio.gather(*calls)
    return "".join(order)


@in_a_loop
async def test_keys_take_turns_and_smaller_tasks_go_first():
    large, small = 100 * BULK_SIZE, 2 * BULK_SIZE
    assert await order_of([*[("R", "red", large)] * 4, *[("B", "blue", large)] * 2]) == "RBRBRR"
    assert await order_of([*[("L", None, large)] * 4, ("s", None, small)]) == "sLLLL"


@in_a_loop
async def test_smaller_tasks_do_not_pass_a_large_one_for_ever(monkeypatch):
    monkeypatch.setitem(workers_module._MAX_THREADS, Lane.BULK, 1)
    workers, permits, order = Workers(), threading.Semaphore(0), []

    def start(name, size):
        def work():
            order.append(name)
            permits.acquire(timeout=PATIENCE)

        return asyncio.create_task(workers.run(Lane.BULK, work, size=size * BULK_SIZE))

    calls = [start("s", 2)]
    await until(lambda: order)
    calls.append(start("L", 9))
    for count in range(2, 9):
        calls.append(start("s", 2))
        await asyncio.sleep(0)
        permits.release()
        await until(lambda count=count: len(order) == count)
    assert "".join(order) == "sssssLss"
    permits.release(2)
    await asyncio.gather(*calls)


@in_a_loop
async def test_a_thread_that_cannot_start_or_dies_at_once_holds_nothing_up(monkeypatch):
    workers, start = Workers(), _thread.start_new_thread

    def refuse(function, args):
        raise RuntimeError("can't start new thread")

    def start_and_die(function, args):
        monkeypatch.setattr(_thread, "start_new_thread", start)
        start(id, args)

    monkeypatch.setattr(workers_module, "_RECHECK_SECONDS", 0.01)
    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    with pytest.raises(QueueFullError):
        await workers.run(Lane.PLAIN, int)
    assert workers.num_preparing == 0
    monkeypatch.setattr(_thread, "start_new_thread", start_and_die)
    assert await workers.run(Lane.PLAIN, int, "7") == 7
    monkeypatch.setattr(_thread, "start_new_thread", refuse)  # The one that exists does both.
    assert await asyncio.gather(*(workers.run(Lane.PLAIN, int, n) for n in "12")) == [1, 2]
