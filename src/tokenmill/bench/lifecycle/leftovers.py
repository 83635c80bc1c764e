"""Checks of "nothing behind": drop streams, then see what the server says of itself."""

import asyncio
import time
from contextlib import suppress
from itertools import pairwise

from tokenmill.bench.lifecycle.findings import (
    NOTHING_DROPPED,
    Check,
    Finding,
    failed,
    held,
    unobserved,
)
from tokenmill.bench.lifecycle.probes import Probe, Prober
from tokenmill.bench.reply import ReceivedReply
from tokenmill.bench.server_metrics import Scrape, scrape

GAUGES = {
    Check.REQUEST_GAUGES: (
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "llamacpp:requests_processing",
        "llamacpp:requests_deferred",
    ),
    Check.CACHE_GAUGES: (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "tokenmill:held_kv_blocks",
    ),
    Check.TABLE_GAUGES: ("tokenmill:live_requests", "tokenmill:live_sequences"),
}
_TOKEN_COUNTERS = ("vllm:generation_tokens_total", "llamacpp:tokens_predicted_total")

_LONG_TOKENS = 512
_LATEST_DROP_CHUNK = 24
_LATEST_DROP_SECONDS = 0.05
_MOST_WASTED_SHARE = 0.25  # A server that ignores the early drops wastes a third.
_RISING_POLL_INTERVAL = 0.02
_SETTLING_POLL_INTERVAL = 0.5


class LeftoverChecks:
    """`drop_streams` does the work; the other methods judge what it saw."""

    def __init__(self, prober: Prober, at_start: Scrape, settle_time: float) -> None:
        self._prober = prober
        self._at_start = at_start
        self._settle_time = settle_time
        self._scrapes = [at_start]
        self._token_counter = next(filter(at_start.values.__contains__, _TOKEN_COUNTERS), None)
        self._before_drops = at_start
        self._num_choices = 1
        self._dropped: list[Probe] = []
        self._mishap: Finding | None = None

    @property
    def dropped_ids(self) -> list[str]:
        return [probe.header_id for probe in self._dropped if probe.header_id]

    async def drop_streams(self, count: int, num_choices: int) -> None:
        """Sends nothing after the last drop: a further step could refresh a stale gauge."""
        await self._see_gauges_rise()
        self._before_drops = await self._scrape()
        self._num_choices = num_choices
        probes = [self._long_probe().changed(n=num_choices) for _ in range(count)]
        replies = await asyncio.gather(
            *(self._drop(probe, early=number % 3 == 2) for number, probe in enumerate(probes))
        )
        for probe, reply in zip(probes, replies, strict=True):
            if reply is None or reply.dropped:
                self._dropped.append(probe)
            elif reply.error and not reply.refused:
                self._mishap = failed(reply.error, probe)
        await self._wait_until_still()

    def gauges(self, check: Check) -> Finding:
        names = self._exported(check)
        if not names:
            return unobserved("/metrics has no gauge for it")
        if not self._dropped:
            return NOTHING_DROPPED
        last, evidence = self._scrapes[-1], self._dropped[0]
        for name in names:
            if name not in last.values:
                return failed(f"{name} can no longer be read", evidence)
            if (lowest := min(seen.values.get(name, 0) for seen in self._scrapes)) < 0:
                return failed(f"{name} went down to {lowest:g}", evidence)
        if stuck := next(filter(last.values.get, names), None):
            if self._at_start.values[stuck]:
                return unobserved(f"{stuck} was {self._at_start.values[stuck]:g} before we began")
            value = f"{last.values[stuck]:g}"
            return failed(f"{stuck} is {value}, {self._settle_time:g} s after the drops", evidence)
        if not self._rose(check):
            return unobserved(f"{names[0]} stayed at 0 under load")
        return held(", ".join(names))

    def work_stops(self) -> Finding:
        if self._token_counter is None:
            return unobserved("/metrics does not count generated tokens")
        if not self._dropped:
            return NOTHING_DROPPED
        if any(map(self._at_start.values.get, GAUGES[Check.REQUEST_GAUGES])):
            return unobserved("the server has other work")
        if self._is_generating():
            detail = f"still generating {self._settle_time:g} s after the drops"
            return failed(detail, self._dropped[0])
        generated = self._scrapes[-1].growth(self._token_counter, since=self._before_drops)
        asked = len(self._dropped) * self._num_choices * _LONG_TOKENS
        if generated <= 0:
            return unobserved(f"{self._token_counter} leaves out dropped streams")
        detail = f"{generated:.0f} of the {asked} tokens asked for were generated"
        if generated > asked * _MOST_WASTED_SHARE:
            return failed(detail, self._dropped[0])
        return held(detail)

    async def still_serves(self) -> Finding:
        probe = self._prober.greedy(1, 8)
        if error := (await self._prober.send(probe)).error:
            return failed(error, probe)
        if self._mishap:
            return self._mishap
        if not self._dropped:
            return NOTHING_DROPPED
        return held(f"{len(self._dropped)} streams with n={self._num_choices} were dropped")

    def counters(self) -> Finding:
        readable = [seen for seen in self._scrapes if seen.counters]
        if len(readable) < 2:
            return unobserved("/metrics has no counters")
        if not self._dropped:
            return NOTHING_DROPPED
        for earlier, later in pairwise(readable):
            for name in sorted(earlier.counters & later.counters):
                if (growth := later.growth(name, since=earlier)) < 0:
                    return failed(f"{name} fell by {-growth:g}", self._dropped[0])
        return held(f"{len(readable[-1].counters)} counters, read {len(readable)} times")

    def _long_probe(self) -> Probe:
        return self._prober.sampled(self._prober.rng.randint(1, 6), _LONG_TOKENS)

    async def _drop(self, probe: Probe, early: bool) -> ReceivedReply | None:
        """An early drop goes by the clock, to catch a request that is queued or in prefill."""
        rng = self._prober.rng
        if not early:
            return await self._prober.send(probe, drop_after=rng.randint(0, _LATEST_DROP_CHUNK))
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.uniform(0, _LATEST_DROP_SECONDS)):
                return await self._prober.send(probe)
        return None

    async def _see_gauges_rise(self) -> None:
        """A gauge that is always 0 proves nothing, so each is first watched under load."""
        probe = self._long_probe()
        checks = [check for check in GAUGES if self._exported(check)]
        deadline = time.monotonic() + self._settle_time
        async with asyncio.TaskGroup() as group:
            stream = group.create_task(self._prober.send(probe))
            while not all(map(self._rose, checks)) and not stream.done():
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(_RISING_POLL_INTERVAL)
                await self._scrape()
            stream.cancel()

    async def _wait_until_still(self) -> None:
        names = [name for check in GAUGES for name in self._exported(check)]
        deadline = time.monotonic() + self._settle_time
        await self._pause_and_scrape()  # Only a second reading can tell whether a counter moves.
        while True:
            last = await self._pause_and_scrape()
            busy = any(map(last.values.get, names)) or self._is_generating()
            if not busy or time.monotonic() > deadline:
                return

    def _is_generating(self) -> bool:
        earlier, later = self._scrapes[-2:]
        return self._token_counter is not None and later.growth(self._token_counter, earlier) > 0

    def _exported(self, check: Check) -> list[str]:
        return [name for name in GAUGES[check] if name in self._at_start.values]

    def _rose(self, check: Check) -> bool:
        return any(seen.values.get(name) for seen in self._scrapes for name in GAUGES[check])

    async def _pause_and_scrape(self) -> Scrape:
        await asyncio.sleep(min(_SETTLING_POLL_INTERVAL, self._settle_time / 4))
        return await self._scrape()

    async def _scrape(self) -> Scrape:
        self._scrapes.append(await scrape(self._prober.client))
        return self._scrapes[-1]
