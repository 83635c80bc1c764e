"""The values that `LLM.get_metrics` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


@dataclass
class Metric:
    name: str  # A counter's has no "_total".
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: float


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """Scripts test for this class. No metric here has it."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # Cumulative, by upper bound; the last is "+Inf".


def read_metrics(registry: "CollectorRegistry") -> list[Metric]:
    metrics: list[Metric] = []
    for family in registry.collect():
        buckets: dict[str, int] = {}
        for sample in family.samples:
            part = sample.name.removeprefix(family.name)
            if family.type == "gauge":
                metrics.append(Gauge(family.name, sample.labels, sample.value))
            elif part == "_total":
                metrics.append(Counter(family.name, sample.labels, sample.value))
            elif part == "_bucket":
                buckets[sample.labels["le"]] = int(sample.value)
            elif part == "_sum":  # It follows the buckets of its series.
                count = buckets["+Inf"]
                metrics.append(Histogram(family.name, sample.labels, count, sample.value, buckets))
                buckets = {}
    return metrics
