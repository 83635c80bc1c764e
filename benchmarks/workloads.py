"""The workloads by which engines are compared. Peers import this too: standard library only.

Prompts are fresh random token ids, so no cache helps unless a workload shares a prefix on purpose.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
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


STANDARD = {
    "solo": Workload(prompt=32, output=128, repeats=2),
    "prefill": Workload(prompt=1024, output=1, repeats=2),
    "batch": Workload(prompt=128, output=128, concurrency=16),
    "prefix": Workload(prompt=32, output=32, concurrency=16, shared=512),
    "fanout": Workload(prompt=512, output=64, n=8, temperature=0.8, top_p=0.95),
}
# Reads a prompt of this many tokens, then continues it from the cache.
LONG = {"2k": 2000, "4k": 4000, "8k": 8000, "16k": 16000}
LONG_OUTPUT = 128
NAMES = [*STANDARD, *LONG]

# Completes these prompts at the same time.
Complete = Callable[[list[list[int]], Workload], None]


def context_size(prompt: int) -> int:
    """The cells that a peer's cache gets for a long prompt."""
    return 8192 if prompt + LONG_OUTPUT < 8192 else 16384


def random_tokens(count: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(count)]


def warm_up(complete: Complete) -> None:
    complete([random_tokens(40)], Workload(prompt=40, output=8))


def measure(name: str, complete: Complete) -> dict[str, float]:
    """Tokens a second by the wall clock, for each column that the workload fills."""
    if name in LONG:
        prefix = random_tokens(LONG[name])
        read, write = Workload(prompt=len(prefix), output=1), Workload(prompt=1, output=LONG_OUTPUT)
        return {
            f"prefill {name}": _rate([[prefix]], read, complete),
            f"solo {name}": _rate([[[*prefix, 1000]]], write, complete),
        }
    workload = STANDARD[name]
    prefix = random_tokens(workload.shared)
    batches = [
        [prefix + random_tokens(workload.prompt) for _ in range(workload.concurrency)]
        for _ in range(workload.repeats)
    ]
    return {name: _rate(batches, workload, complete)}


def _rate(batches: list[list[list[int]]], workload: Workload, complete: Complete) -> float:
    """Counts prompt tokens if only one token is generated, and generated tokens otherwise."""
    start = time.perf_counter()
    for prompts in batches:
        complete(prompts, workload)
    seconds = time.perf_counter() - start
    each = workload.prompt if workload.output == 1 else workload.output * workload.n
    return each * workload.concurrency * workload.repeats / seconds


def difference(deep: dict[str, float], shallow: dict[str, float]) -> dict[str, float]:
    """The speed of the layers that one model has more than another."""
    return {column: 1 / (1 / deep[column] - 1 / shallow[column]) for column in deep}


def answer_requests(complete: Complete) -> None:
    """A peer's main loop: a workload's name comes in on each line, and its figures go out."""
    warm_up(complete)
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(measure(line.strip(), complete)), flush=True)


def passages(count: int) -> list[str]:
    """Different passages of English, of 10 to 150 words."""
    words, rng = Path(__file__).with_name("english.txt").read_text().split(), random.Random(0)
    starts = rng.sample(range(len(words) - 150), count)
    return [" ".join(words[start : start + rng.randint(10, 150)]) for start in starts]
