"""The routes that concern every replica, and how their replies become one."""

from collections.abc import Callable, Sequence

import msgspec
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.replicas.messages import WholeReply
from tokenmill.server.apis.operations import CacheReset, Load

Merge = Callable[[Sequence[WholeReply]], bytes]


class _Scrapes:
    """Each metric once, with a series for each replica: its rank is the label `engine`."""

    def __init__(self, replies: Sequence[WholeReply]) -> None:
        self._replies = replies

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for reply in self._replies:
            engine = {"engine": str(reply.rank)}
            for family in text_string_to_metric_families(reply.body.decode()):
                samples = [one._replace(labels=one.labels | engine) for one in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        count = len(self._replies)
        up = GaugeMetricFamily("tokenmill:replicas", "Replicas that answered this scrape.", count)
        return [*families.values(), up]


def _metrics(replies: Sequence[WholeReply]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Scrapes(replies))
    return generate_latest(registry)


def _load(replies: Sequence[WholeReply]) -> bytes:
    loads = (msgspec.json.decode(reply.body, type=Load) for reply in replies)
    return msgspec.json.encode(Load(sum(load.server_load for load in loads)))


def _cache_reset(replies: Sequence[WholeReply]) -> bytes:
    resets = (msgspec.json.decode(reply.body, type=CacheReset) for reply in replies)
    return msgspec.json.encode(CacheReset(all(reset.success for reset in resets)))


MERGES: dict[tuple[str, str], Merge] = {
    ("GET", "/metrics"): _metrics,
    ("GET", "/load"): _load,
    ("POST", "/reset_prefix_cache"): _cache_reset,
}
