"""The metrics of several engines and of the memory that they share, as one page."""

import copy
from collections.abc import Iterable, Mapping

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenmill.api.memory import MemoryBound


class MergedMetrics:
    """A Prometheus collector. The format allows each metric once, with all of its series."""

    def __init__(self, *sources: Collector) -> None:
        self._sources = sources

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for family in (family for source in self._sources for family in source.collect()):
            if earlier := merged.get(family.name):
                earlier.samples = earlier.samples + family.samples
            else:
                merged[family.name] = copy.copy(family)
        return merged.values()


class MemoryMetrics:
    """A Prometheus collector."""

    def __init__(self, bound: MemoryBound, labels: Mapping[str, str]) -> None:
        self._bound = bound
        self._labels = labels

    def collect(self) -> Iterable[Metric]:
        for name, meaning, value in (
            ("open_request_bytes", "The memory that open requests hold.", self._bound.num_bytes),
            ("max_open_request_bytes", "The most that they may hold.", self._bound.limit),
        ):
            family = GaugeMetricFamily(f"tokenmill:{name}", meaning, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
