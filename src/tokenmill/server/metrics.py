"""The metrics of several engines and of what they share, as one page."""

import copy
from collections.abc import Iterable, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenmill.api.memory import MemoryBound
from tokenmill.server.store import ResponseStore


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


class SharedMetrics:
    """A Prometheus collector."""

    def __init__(self, store: ResponseStore, bound: MemoryBound, labels: Mapping[str, str]) -> None:
        self._store = store
        self._bound = bound
        self._labels = labels

    def collect(self) -> Iterable[Metric]:
        store, bound = self._store, self._bound
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "stored_responses", "Responses kept for later requests.", len(store)),
            (gauge, "stored_response_bytes", "The memory that they take.", store.num_bytes),
            (counter, "evicted_responses", "Responses dropped to make room.", store.num_evicted),
            (gauge, "open_request_bytes", "The memory that open requests hold.", bound.num_bytes),
            (gauge, "max_open_request_bytes", "The most that they may hold.", bound.limit),
        ):
            family = kind(f"tokenmill:{name}", meaning, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
