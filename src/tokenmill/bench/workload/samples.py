"""Samples, which have no identity, and the requests made from them, which do."""

import random
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenmill.exceptions import TokenmillError


@dataclass(frozen=True, slots=True)
class Sample:
    """Immutable and without an id, so a workload may hold the same one any number of times."""

    prompt: str
    prompt_len: int
    output_len: int
    texts: tuple[str, ...] = ()  # To embed or rerank in one request, in place of `prompt`.


@dataclass(frozen=True, slots=True)
class BenchRequest:
    id: str
    sample: Sample


def oversample(samples: Sequence[Sample], count: int, rng: random.Random) -> list[Sample]:
    """All of `samples`, topped up to `count` with random picks."""
    return [*samples, *rng.choices(samples, k=max(0, count - len(samples)))]


def in_batches(samples: Sequence[Sample], size: int) -> list[Sample]:
    """For a pooling model, which takes many texts in a request."""
    batches = (samples[start : start + size] for start in range(0, len(samples), size))
    return [
        Sample("", sum(one.prompt_len for one in batch), 0, tuple(one.prompt for one in batch))
        for batch in batches
    ]


def new_id_prefix() -> str:
    """Not seeded: two clients that run the same command must not collide."""
    return f"bench-{secrets.token_hex(4)}-"


def number_requests(samples: Iterable[Sample], id_prefix: str) -> list[BenchRequest]:
    """The last step of every workload, after filtering, shuffling and oversampling."""
    return [BenchRequest(f"{id_prefix}{number}", sample) for number, sample in enumerate(samples)]


def require_distinct_ids(requests: Iterable[BenchRequest]) -> None:
    for request_id, count in Counter(request.id for request in requests).most_common(1):
        if count > 1:
            raise TokenmillError(f"{count} requests have the id {request_id!r}")
