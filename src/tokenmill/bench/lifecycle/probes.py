"""The requests that the checks send."""

import asyncio
import random
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from tokenmill.bench.client import Client
from tokenmill.bench.reply import ReceivedReply
from tokenmill.bench.workload.samples import new_id_prefix

_PEOPLE = ("miller", "ferryman", "teacher", "captain", "baker", "doctor", "weaver", "shepherd")
_DEEDS = ("found", "painted", "carried", "sold", "mended", "hid", "measured", "borrowed")
_THINGS = ("lantern", "map", "kettle", "violin", "ladder", "compass", "letter", "basket")
_PLACES = ("harbour", "orchard", "station", "library", "bridge", "market", "tower", "quarry")


@dataclass(frozen=True)
class Probe:
    body: Mapping[str, Any]
    header_id: str | None

    def changed(self, **fields: Any) -> "Probe":
        """A field set to None is left out."""
        body = {key: value for key, value in {**self.body, **fields}.items() if value is not None}
        return replace(self, body=body)

    def with_id(self, request_id: str) -> "Probe":
        return replace(self, header_id=request_id)

    def with_id_in_body(self, request_id: str) -> "Probe":
        return replace(self.changed(request_id=request_id), header_id=None)

    def unstreamed(self) -> "Probe":
        return self.changed(stream=None, stream_options=None)

    def uncached(self) -> "Probe":
        """A copy that misses the prefix cache, on a server that knows `cache_salt`."""
        return self.changed(cache_salt=secrets.token_hex(4))


class Prober:
    """Makes probes from a seed, and sends them."""

    def __init__(self, client: Client, model: str, seed: int) -> None:
        self.client = client
        self.rng = random.Random(seed)
        self._model = model
        prefix = new_id_prefix()
        self._ids = (f"{prefix}{number}" for number in count())

    def new_id(self) -> str:
        return next(self._ids)

    def greedy(self, num_sentences: int, max_tokens: int) -> Probe:
        """A story to continue. A sentence is about ten tokens."""
        story = " ".join(self._sentence() for _ in range(num_sentences))
        body = self.client.target.body(self._model, f"{story} Then, to their surprise,", max_tokens)
        return Probe({**body, "temperature": 0, "ignore_eos": True}, self.new_id())

    def sampled(self, num_sentences: int, max_tokens: int) -> Probe:
        seed = self.rng.randrange(2**31)
        return self.greedy(num_sentences, max_tokens).changed(temperature=1, seed=seed)

    async def send(self, probe: Probe, drop_after: int | None = None) -> ReceivedReply:
        return await self.client.send(probe.body, probe.header_id, drop_after)

    async def send_together(self, probes: Iterable[Probe]) -> list[ReceivedReply]:
        return await asyncio.gather(*map(self.send, probes))

    def _sentence(self) -> str:
        person, deed, thing, place = map(self.rng.choice, (_PEOPLE, _DEEDS, _THINGS, _PLACES))
        return f"The {person} {deed} a {thing} near the old {place}."
