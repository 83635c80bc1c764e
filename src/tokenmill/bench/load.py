"""Sends a workload to a server on schedule, and records what happens."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tokenmill.bench.client import Client
from tokenmill.bench.reply import ReceivedReply
from tokenmill.bench.workload.samples import BenchRequest, require_distinct_ids

_LAG_PROBE_INTERVAL = 0.05


@dataclass(frozen=True)
class LoadPlan:
    model: str
    requests: Sequence[BenchRequest]
    arrival_times: Sequence[float]
    max_concurrency: int | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TimedRequest:
    request: BenchRequest
    queue_time: float  # From when it was due to when it was sent.
    reply: ReceivedReply


@dataclass(frozen=True)
class Recording:
    exchanges: list[TimedRequest]  # Those that ended, well or badly, in the order of the workload.
    num_unfinished: int  # Unsent or in flight when the run was stopped.
    started_at: float
    duration: float
    client_cpu_time: float
    client_lags: list[float]  # How late this process woke from each of its short sleeps.


async def send_load(
    client: Client, load: LoadPlan, stop: asyncio.Event, on_reply: Callable[[ReceivedReply], None]
) -> Recording:
    """Returns when every request has ended, or as soon as `stop` is set."""
    require_distinct_ids(load.requests)
    slots: AbstractAsyncContextManager[None] = (
        asyncio.Semaphore(load.max_concurrency) if load.max_concurrency else nullcontext()
    )
    ended: dict[str, TimedRequest] = {}
    lags: list[float] = []
    started_at, cpu_at_start = time.perf_counter(), time.thread_time()

    async def send(request: BenchRequest, due_at: float) -> None:
        target, sample = client.target, request.sample
        if target.pooling:
            body = target.pooling_body(load.model, sample.texts)
        else:
            body = target.body(load.model, sample.prompt, sample.output_len)
        async with slots:
            reply = await client.send({**body, **load.extra_body}, request.id)
        ended[request.id] = TimedRequest(request, max(0.0, reply.sent_at - due_at), reply)
        on_reply(reply)

    async def send_all() -> None:
        async with asyncio.TaskGroup() as senders:
            for request, arrival_time in zip(load.requests, load.arrival_times, strict=True):
                due_at = started_at + arrival_time
                # Yields even when late, so that a burst does not hold up its own first requests.
                await asyncio.sleep(due_at - time.perf_counter())
                senders.create_task(send(request, due_at))

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in (send_all(), stop.wait(), _watch_lag(lags))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        duration, cpu_time = time.perf_counter() - started_at, time.thread_time() - cpu_at_start
        for task in tasks:
            task.cancel()
    return Recording(
        exchanges=[ended[request.id] for request in load.requests if request.id in ended],
        num_unfinished=len(load.requests) - len(ended),
        started_at=started_at,
        duration=duration,
        client_cpu_time=cpu_time,
        client_lags=lags,
    )


async def _watch_lag(lags: list[float]) -> None:
    while True:
        due_at = time.perf_counter() + _LAG_PROBE_INTERVAL
        await asyncio.sleep(_LAG_PROBE_INTERVAL)
        lags.append(time.perf_counter() - due_at)
