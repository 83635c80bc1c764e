"""`bench lifecycle` must blame a server for its fault, and for nothing else."""

import asyncio
import json
import re
import shlex

import pytest

from tests.bench import mock_engine as engines
from tests.bench.mock_server import HANG, ScriptedServer, closed_port
from tokenmill.bench.client import Target, connect
from tokenmill.bench.lifecycle.findings import Check, Verdict
from tokenmill.bench.lifecycle.inspection import InspectionOptions, inspect_server

SHARED_IDS = {Check.SHARED_HEADER_ID, Check.SHARED_BODY_ID}
CROWDS = {Check.GREEDY_IN_CROWD, Check.SEEDED_IN_CROWD}
GAUGES = {Check.REQUEST_GAUGES, Check.CACHE_GAUGES, Check.TABLE_GAUGES}

FAULTS = {
    engines.HangsOnSharedId: SHARED_IDS,
    engines.RefusesSharedIdInBody: {Check.SHARED_BODY_ID},
    engines.MixesUpNamesakes: SHARED_IDS | {Check.DROPPED_NAMESAKE},
    engines.AbortsNamesakes: {Check.DROPPED_NAMESAKE},
    engines.RemembersDroppedIds: {Check.REUSED_ID},
    engines.EndsOnlyTheLastChoice: {Check.SEVERAL_CHOICES},
    engines.CacheChangesLogprobs: {Check.REPEATED},
    engines.CrowdChangesText: CROWDS,
    engines.CrowdChangesSeededText: {Check.SEEDED_IN_CROWD},
    engines.MixesUpNamesakesAndVaries: CROWDS | SHARED_IDS,
    engines.LeaksParentRecords: {Check.TABLE_GAUGES},
    engines.LeaksBlocks: {Check.CACHE_GAUGES},
    engines.ReleasesTwice: {Check.REQUEST_GAUGES},
    engines.UpdatesGaugesOnlyInSteps: {Check.REQUEST_GAUGES},
    engines.DiesOfDrops: {Check.STILL_SERVES, Check.REUSED_ID},
    engines.IgnoresDisconnects: {Check.WORK_STOPS},
    engines.MissesSomeDisconnects: {Check.WORK_STOPS},
    engines.GeneratesForEver: {Check.WORK_STOPS},
    engines.TakesBackDroppedTokens: {Check.COUNTERS},
}


def inspect(engine, timeout=60, **target):
    async def run():
        options = InspectionOptions(0, 6, settle_time=0.2, time_limit=120, show_progress=False)
        async with (
            engine.running(),
            connect(Target(engine.url, timeout=timeout, **target)) as client,
        ):
            return await inspect_server(client, "mock", options)

    return asyncio.run(run())


def checks_with(verdict, findings):
    return {check for check, finding in findings.items() if finding.verdict is verdict}


@pytest.mark.parametrize("target", [{}, {"chat": True, "endpoint": "/v1/chat/completions"}])
def test_a_sound_server_passes_every_check(target):
    assert checks_with(Verdict.HELD, inspect(engines.MockEngine(), **target)) == set(Check)


@pytest.mark.parametrize("engine", FAULTS)
def test_a_fault_fails_its_own_checks_and_no_other(engine):
    findings = inspect(engine(), timeout=2 if engine is engines.HangsOnSharedId else 60)
    assert checks_with(Verdict.FAILED, findings) == FAULTS[engine]
    assert all(findings[check].probe for check in FAULTS[engine])


def test_every_check_has_a_fault_that_fails_it():
    assert set().union(*FAULTS.values()) == set(Check)


@pytest.mark.parametrize(
    ("engine", "hidden"),
    [
        (engines.Bare, GAUGES | {Check.WORK_STOPS, Check.COUNTERS, Check.SEVERAL_CHOICES}),
        (engines.GaugesAlwaysZero, GAUGES),
        (engines.HasOtherClients, GAUGES | {Check.WORK_STOPS}),
    ],
)
def test_what_cannot_be_seen_is_neither_held_nor_failed(engine, hidden):
    findings = inspect(engine())
    assert checks_with(Verdict.UNOBSERVED, findings) == hidden
    assert checks_with(Verdict.HELD, findings) == set(Check) - hidden


def test_the_command_exits_with_0_if_nothing_failed(bench):
    with engines.Bare().in_background() as server:
        outcome = bench("lifecycle", "--base-url", server.url, "--settle-time-sec", 0.1)
    assert outcome.status == 0
    assert re.search(r"^\d+ held, 0 failed, \d+ not observed$", outcome.out, re.MULTILINE)


def test_a_failure_is_shown_with_its_request_and_without_the_key(bench, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with engines.RefusesSharedIdInBody(step_seconds=0.001).in_background() as server:
        outcome = bench("lifecycle", "--base-url", server.url)
    assert outcome.status == 1
    (row,) = [line for line in outcome.out.splitlines() if "FAILED" in line]
    assert "Requests share an id in the body" in row
    assert row.endswith(r"HTTP 400: duplicate id \x1b[31m")
    (command,) = [shlex.split(line) for line in outcome.out.splitlines() if "curl" in line]
    assert command[2] == f"{server.url}/v1/completions"
    assert json.loads(command[-1])["request_id"].startswith("bench-")
    assert "hush" not in outcome.out


def test_a_server_that_never_answers_is_cut_off_at_the_time_limit(bench):
    with ScriptedServer(lambda body: [HANG]).in_background() as server:
        outcome = bench("lifecycle", "--base-url", server.url, "--time-limit-sec", 0.2)
    assert outcome.status == 3
    assert outcome.out.count("cut off by --time-limit-sec") == len(Check)


def test_a_server_that_fails_plain_requests_is_not_judged(bench):
    with ScriptedServer(lambda body: []).in_background() as server:
        outcome = bench("lifecycle", "--base-url", server.url, "--disable-tqdm")
    assert (outcome.status, outcome.out) == (1, "")
    assert "a plain request" in outcome.err


def test_an_unreachable_server_is_one_line(bench):
    with closed_port() as url:
        outcome = bench("lifecycle", "--base-url", url)
    assert outcome.status == 1
    assert outcome.err == f"tokenmill: error: cannot reach {url}: Connection refused\n"
