"""The metrics of several engines and of what they share, as one page."""

import copy
from collections.abc import Callable, Iterable, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

Reading = tuple[str, str, int]  # A name, its meaning and its value.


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


class Readings:
    """A Prometheus collector of numbers that are read at each scrape."""

    def __init__(self, read: Callable[[], Iterable[Reading]], labels: Mapping[str, str]) -> None:
        self._read = read
        self._labels = labels

    def collect(self) -> Iterable[Metric]:
        for name, meaning, value in self._read():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"tokenmill:{name}", meaning, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
