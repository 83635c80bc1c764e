"""How a machine's cores and memory are divided among the replicas on it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.config import AsyncEngineArgs
from tokenmill.exceptions import TokenmillError


class Node(NamedTuple):
    """One machine, as Ray counts it and as a process on it finds it."""

    ray_cpus: float  # Hyperthreads count here.
    ray_memory: float  # What was available when Ray started.
    cores: int
    available_memory: int  # Now.


def cpus_per_replica(free_cpus: Sequence[float], num_replicas: int) -> int:
    """The most that each replica can have, if none spans two nodes."""
    for cpus in range(int(max(free_cpus, default=0)), 0, -1):
        if sum(free // cpus for free in free_cpus) >= num_replicas:
            return cpus
    raise TokenmillError(
        f"{num_replicas} replicas need a CPU each, but the cluster has "
        f"{sum(map(int, free_cpus))} free. Lower --replicas, or give --threads to wait for more."
    )


def args_for_replica(args: AsyncEngineArgs, rank: int, cpus: int, node: Node) -> AsyncEngineArgs:
    """A replica gets the same share of its node's cores and memory as of Ray's CPUs."""
    threads = max(1, min(cpus, int(node.cores * cpus / node.ray_cpus)))
    # In bytes, so that a replica which restarts beside busy ones gets what it had before.
    budget = node.ray_memory * cpus / node.ray_cpus
    memory_share = min(1.0, budget / max(1, node.available_memory))
    return dataclasses.replace(
        args,
        threads=args.threads or threads,
        gpu_memory_utilization=args.gpu_memory_utilization * memory_share,
        device_memory_utilization=None,  # It has been read into the former.
        seed=args.seed + rank,  # Or every replica would draw the same "random" answers.
    )
