"""What is checked, what can come of it, and how that is shown."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum

from tokenmill.bench.client import REQUEST_ID_HEADER
from tokenmill.bench.console import printable
from tokenmill.bench.lifecycle.probes import Probe


class Check(Enum):
    SHARED_HEADER_ID = "Own answer", "Requests share an id in the header"
    SHARED_BODY_ID = "Own answer", "Requests share an id in the body"
    DROPPED_NAMESAKE = "Own answer", "One of two with the same id is dropped"
    REUSED_ID = "Own answer", "A dropped request's id is used again"
    SEVERAL_CHOICES = "Own answer", "Each of n choices ends once"
    REPEATED = "Same answer", "Repeated alone"
    GREEDY_IN_CROWD = "Same answer", "Greedy, in a crowd"
    SEEDED_IN_CROWD = "Same answer", "Seeded, in a crowd"
    STILL_SERVES = "Nothing behind", "Serves during and after the drops"
    WORK_STOPS = "Nothing behind", "Dropped streams stop generating"
    REQUEST_GAUGES = "Nothing behind", "Running and waiting return to 0"
    CACHE_GAUGES = "Nothing behind", "KV cache use returns to 0"
    TABLE_GAUGES = "Nothing behind", "Request tables are empty"
    COUNTERS = "Nothing behind", "No counter goes down"

    def __init__(self, promise: str, title: str) -> None:
        self.promise = promise
        self.title = title


class Verdict(StrEnum):
    HELD = "held"
    FAILED = "FAILED"
    UNOBSERVED = "not observed"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str
    probe: Probe | None = None  # The request that shows a failure.


def held(detail: str) -> Finding:
    return Finding(Verdict.HELD, detail)


def failed(detail: str, probe: Probe) -> Finding:
    return Finding(Verdict.FAILED, detail, probe)


def unobserved(detail: str) -> Finding:
    return Finding(Verdict.UNOBSERVED, detail)


NOTHING_DROPPED = unobserved("no stream could be dropped")


def finding_lines(findings: Mapping[Check, Finding], url: str) -> Iterator[str]:
    """The table, then the request behind each failure."""
    rows = [("Promise", "Check", "Result", "Detail")]
    rows += [
        (check.promise, check.title, findings[check].verdict, printable(findings[check].detail))
        for check in Check
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    for check in Check:
        if probe := findings[check].probe:
            yield ""
            yield f"{check.title}: failed on this request"
            yield f"  {_curl_command(probe, url)}"
    counts = Counter(finding.verdict for finding in findings.values())
    yield ""
    yield ", ".join(f"{counts[verdict]} {verdict.lower()}" for verdict in Verdict)


def _curl_command(probe: Probe, url: str) -> str:
    """Without the user's own headers, which may hold a key."""
    words = ["curl", "-N", url, "-H", "Content-Type: application/json"]
    if probe.header_id:
        words += ["-H", f"{REQUEST_ID_HEADER}: {probe.header_id}"]
    return shlex.join([*words, "-d", json.dumps(probe.body)])
