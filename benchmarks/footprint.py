"""Launch time, peak memory, and speed beside a busy process, for each weight format. Linux only.

python -m benchmarks.footprint [launch] [long] [busy] [--model MODEL]
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.sides import PAIRINGS, quantization_flags, tokenmill_side
from tests.support.real_models import SMOLLM2_360M
from tokenmill import LLM, SamplingParams, TokensPrompt

MIB = 2**20
ROUNDS = 3


def launch_once(model: str, quantization: str | None) -> tuple[float, float]:
    """Seconds from the start of `tokenmill run` to its first byte of answer, and its peak MiB."""
    command = [sys.executable, "-m", "tokenmill", "run", model, "Name a river.", "--max-tokens=8"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, *quantization_flags(quantization)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    process.stdout.read(1)
    seconds = time.perf_counter() - start
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return seconds, usage.ru_maxrss / 1024


def launch(model: str) -> None:
    formats = {name: pairing.quantization for name, pairing in PAIRINGS.items()}
    if model.endswith(".gguf"):
        formats = {f"A file of {os.path.getsize(model) / MIB:.0f} MiB": None}
    rounds = [
        {name: launch_once(model, quantization) for name, quantization in formats.items()}
        for _ in range(ROUNDS)
    ]
    for name in formats:
        seconds, peaks = zip(*(figures[name] for figures in rounds), strict=True)
        print(f"{name}: first token after {median(seconds):.2f} s, peak {max(peaks):.0f} MiB")


def long(model: str) -> None:
    """Longer and longer prompts in this process, whose peak therefore belongs to the latest."""
    llm = LLM(model, enable_prefix_caching=False)
    info = llm.llm_engine.info
    for length in workloads.LONG.values():
        if length >= info.max_model_len:
            break
        prompt = TokensPrompt(prompt_token_ids=workloads.random_tokens(length))
        start = time.perf_counter()
        llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        seconds = time.perf_counter() - start
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
        weights, cache = info.weight_bytes / MIB, length / info.block_size * info.block_bytes / MIB
        print(
            f"{length} tokens: {seconds:.1f} s, peak {peak:.0f} MiB = {weights:.0f} of weights"
            f" + {cache:.0f} of cache + {peak - weights - cache:.0f}"
        )


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            process.kill()


def busy(model: str) -> None:
    with tokenmill_side(model, "int4") as run:  # Its short steps suffer most from a stalled worker.
        for name in "solo", "prefill", "prefix":
            shares = []
            for _ in range(ROUNDS):
                quiet = run(name)[name]
                with busy_core():
                    shares.append(run(name)[name] / quiet)
            print(f"int4 {name} beside a busy process: {median(shares):.0%} of its speed")


def main() -> None:
    parts = {part.__name__: part for part in (launch, long, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--model", default=SMOLLM2_360M)
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in args.parts or parts:
        parts[name](args.model)


if __name__ == "__main__":
    main()
