"""Reads a server's Prometheus metrics, where it has them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from tokenmill.bench.client import Client, UnreachableError


@dataclass(frozen=True)
class Scrape:
    values: dict[str, float] = field(default_factory=dict)  # Summed over labels.
    counters: frozenset[str] = frozenset()

    def growth(self, name: str, since: "Scrape") -> float:
        return self.values.get(name, 0.0) - since.values.get(name, 0.0)


async def scrape(client: Client) -> Scrape:
    """Empty if the server has no readable `/metrics`."""
    try:
        status, body = await client.get("/metrics")
        families = list(text_string_to_metric_families(body.decode())) if status == 200 else []
    except (UnreachableError, ValueError, IndexError):
        return Scrape()
    values: defaultdict[str, float] = defaultdict(float)
    counters = set()
    for family in families:
        for sample in family.samples:
            if not math.isfinite(sample.value):
                continue
            values[sample.name] += sample.value
            if family.type == "counter":
                counters.add(sample.name)
    return Scrape(dict(values), frozenset(counters))
