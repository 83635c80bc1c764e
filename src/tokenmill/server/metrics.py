"""The metrics of several engines, as one page."""

import copy
from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.registry import Collector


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
