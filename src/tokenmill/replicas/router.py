"""Prefix affinity, as a policy for Ray's request router."""

import asyncio
import random
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tokenmill.replicas.affinity import Affinity
from tokenmill.replicas.homes import tag_of


class PrefixRouter(RequestRouter):
    """Reads the keyword argument `prefix` of a call, where None asks for any replica at random.

    The argument `home` overrules it: only that replica has what the call refers to.
    Ray queues, probes and retries.
    """

    def initialize_state(self, **kwargs: Any) -> None:
        self._affinity: Affinity[ReplicaID] = Affinity()
        # Ray's own count keeps a request that was cancelled before its replica had confirmed it.
        self._loads: Counter[ReplicaID] = Counter()

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._loads[replica_id] += 1

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._loads -= Counter([replica_id])  # This drops what reaches zero.

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        # A request counts once it is sent. Without a pause, all of a burst would be placed before
        # the first of it was counted.
        await asyncio.sleep(0)
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # If no replica takes it.
        shuffled = random.sample(candidate_replicas, len(candidate_replicas))  # To break ties.
        # If the home has died, any other replica can say that the id is unknown.
        if home := pending_request.kwargs["home"]:
            for replica in shuffled:
                if tag_of(replica.replica_id.unique_id) == home:
                    return [[replica]]
        prefix = pending_request.kwargs["prefix"]
        if prefix is None:
            return [[replica] for replica in shuffled]
        replicas = {replica.replica_id: replica for replica in shuffled}
        loads = {key: self._loads[key] for key in replicas}
        chosen = replicas.pop(self._affinity.choose(prefix, loads))
        return [[chosen], list(replicas.values())]
