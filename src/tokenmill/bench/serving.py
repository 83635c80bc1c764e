"""The serving benchmark from start to end: warm up, send the load, work out the figures."""

import asyncio
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from tokenmill.bench.client import Client
from tokenmill.bench.console import printable
from tokenmill.bench.figures import FigureOptions, compute_figures, server_figures
from tokenmill.bench.load import LoadPlan, Recording, send_load
from tokenmill.bench.reply import ReceivedReply
from tokenmill.bench.server_metrics import scrape
from tokenmill.bench.workload.samples import number_requests
from tokenmill.exceptions import TokenmillError
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils.open_files import raise_file_limit

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def measure_serving(
    client: Client,
    load: LoadPlan,
    options: FigureOptions,
    tokenizer: Tokenizer,
    *,
    num_warmups: int,
    show_progress: bool,
) -> dict[str, Any]:
    """After Ctrl-C or SIGTERM, the figures cover the requests that had ended."""
    raise_file_limit()
    if num_warmups:
        warmup = _warmup_for(load, num_warmups)
        recording = await _send(client, warmup, asyncio.Event(), "Warming up", show_progress)
        errors = [exchange.reply.error for exchange in recording.exchanges if exchange.reply.error]
        if len(errors) == num_warmups:
            raise TokenmillError(f"every warm-up request failed: {printable(errors[0])}")
    before = await scrape(client)
    with _stop_on_signal() as stop:
        recording = await _send(client, load, stop, "Requests", show_progress)
    figures = compute_figures(
        recording, options, lambda text: len(tokenizer.encode(text, add_special_tokens=False))
    )
    if before.values and not stop.is_set():
        figures |= server_figures(before, await scrape(client))
    return figures


def _warmup_for(load: LoadPlan, count: int) -> LoadPlan:
    """The first request again and again, salted so that the real one misses the prefix cache."""
    first = load.requests[0]
    return replace(
        load,
        requests=number_requests([first.sample] * count, f"{first.id}-warmup-"),
        arrival_times=[0.0] * count,
        extra_body={**load.extra_body, "cache_salt": secrets.token_hex(8)},
    )


async def _send(
    client: Client, load: LoadPlan, stop: asyncio.Event, title: str, show_progress: bool
) -> Recording:
    num_failed = 0

    def advance(reply: ReceivedReply) -> None:
        nonlocal num_failed
        if reply.error:
            num_failed += 1
            bar.set_postfix(failed=num_failed, refresh=False)
        bar.update()

    with tqdm(desc=title, total=len(load.requests), unit="req", disable=not show_progress) as bar:
        return await send_load(client, load, stop, advance)


@contextmanager
def _stop_on_signal() -> Iterator[asyncio.Event]:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    try:
        yield stop
    finally:
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
