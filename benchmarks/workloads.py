"""The workloads by which engines are compared. Standard library only, so a peer's Python can run it.

Prompts are fresh random token ids, so no cache helps unless a workload shares a prefix on purpose.
"""

import random
import time
from collections.abc import Callable
from typing import NamedTuple


class Workload(NamedTuple):
    prompt: int
    output: int
    concurrency: int = 1
    repeats: int = 1
    shared: int = 0  # Tokens in front of every prompt.
    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    warm: bool = False  # The shared tokens are computed before the clock starts.

    @property
    def counted_tokens(self) -> int:
        """Prompt tokens if only one token is generated, generated tokens otherwise."""
        each = self.prompt if self.output == 1 else self.output * self.n
        return each * self.concurrency * self.repeats


WORKLOADS = {
    "solo": Workload(prompt=32, output=128, repeats=2),
    "prefill": Workload(prompt=1024, output=1, repeats=2),
    "batch": Workload(prompt=128, output=128, concurrency=16),
    "prefix": Workload(prompt=32, output=32, concurrency=16, shared=512),
    "fanout": Workload(prompt=512, output=64, n=8, temperature=0.8, top_p=0.95),
    "long": Workload(prompt=8000, output=128),
}
STANDARD = ["solo", "prefill", "batch", "prefix", "fanout"]
WARM_UP = Workload(prompt=40, output=8)

# Completes these prompts at the same time.
Complete = Callable[[list[list[int]], Workload], None]


def random_tokens(count: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(count)]


def tokens_per_second(workload: Workload, complete: Complete) -> float:
    prefix = random_tokens(workload.shared)
    batches = [
        [prefix + random_tokens(workload.prompt) for _ in range(workload.concurrency)]
        for _ in range(workload.repeats)
    ]
    start = time.perf_counter()
    for prompts in batches:
        complete(prompts, workload)
    return workload.counted_tokens / (time.perf_counter() - start)
