"""Runs the checks in order, within a time limit."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from tqdm import tqdm

from tokenmill.bench.client import Client
from tokenmill.bench.lifecycle.answers import NUM_CHOICES, AnswerChecks
from tokenmill.bench.lifecycle.findings import Check, Finding, Verdict
from tokenmill.bench.lifecycle.leftovers import GAUGES, LeftoverChecks
from tokenmill.bench.lifecycle.probes import Probe, Prober
from tokenmill.bench.server_metrics import scrape


@dataclass(frozen=True)
class InspectionOptions:
    seed: int
    num_drops: int
    settle_time: float  # How long the server may take to go idle after the last drop.
    time_limit: float
    show_progress: bool


async def inspect_server(
    client: Client, model: str, options: InspectionOptions
) -> dict[Check, Finding]:
    """Checks that the time limit cut off are missing from the result."""
    findings = {}
    progress = tqdm(desc="Checks", total=len(Check), leave=False, disable=not options.show_progress)
    with progress, suppress(TimeoutError):
        async with asyncio.timeout(options.time_limit):
            async for check, finding in _run_checks(Prober(client, model, options.seed), options):
                findings[check] = finding
                progress.update()
    return findings


async def _run_checks(
    prober: Prober, options: InspectionOptions
) -> AsyncIterator[tuple[Check, Finding]]:
    leftovers = LeftoverChecks(prober, await scrape(prober.client), options.settle_time)
    answers = await AnswerChecks.prepare(prober)

    yield Check.REPEATED, await answers.repeated()
    yield Check.GREEDY_IN_CROWD, await answers.in_crowd(seeded=False)
    yield Check.SEEDED_IN_CROWD, await answers.in_crowd(seeded=True)

    yield Check.SHARED_HEADER_ID, await answers.shared_id(Probe.with_id)
    yield Check.SHARED_BODY_ID, await answers.shared_id(Probe.with_id_in_body)
    yield Check.DROPPED_NAMESAKE, await answers.dropped_namesake()
    choices = await answers.several_choices()
    yield Check.SEVERAL_CHOICES, choices

    num_choices = 1 if choices.verdict is Verdict.UNOBSERVED else NUM_CHOICES
    await leftovers.drop_streams(options.num_drops, num_choices)
    for check in GAUGES:
        yield check, leftovers.gauges(check)
    yield Check.WORK_STOPS, leftovers.work_stops()
    yield Check.COUNTERS, leftovers.counters()
    yield Check.STILL_SERVES, await leftovers.still_serves()
    yield Check.REUSED_ID, await answers.reused_ids(leftovers.dropped_ids)
