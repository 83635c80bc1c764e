"""What the prefix cache on disk saves after a restart, and what writing it costs a stream.

python -m benchmarks.disk_cache [--model MODEL] [--tokens 8000]

The files are dropped from the operating system's cache before the second server reads them.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import openai

from benchmarks.workloads import random_tokens
from tests.support.live_server import server_process
from tests.support.real_models import SMOLLM2_360M


def timed_answer(port: int, prompt: list[int]) -> tuple[float, float, str]:
    """Seconds to the first token, the longest wait after it, and the text."""
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", timeout=900)
    request = {"max_tokens": 64, "temperature": 0, "extra_body": {"ignore_eos": True}}
    model = client.models.list().data[0].id
    started = time.perf_counter()
    chunks = client.completions.create(model=model, prompt=prompt, stream=True, **request)
    times, texts = zip(*((time.perf_counter(), c.choices[0].text) for c in chunks), strict=True)
    return times[0] - started, max(b - a for a, b in pairwise(times)), "".join(texts)


def uncache(folder: Path) -> Iterator[int]:
    """Yields each file's size."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_360M)
    parser.add_argument("--tokens", type=int, default=8000)
    args = parser.parse_args()
    prompt, runs = random_tokens(args.tokens), []
    print("| Prompt | First token | Longest wait after it | On disk |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--quantization", "int8", "--no-speculation", "--kv-cache-dir", folder)
        for name in ("Read and written", "Restored"):
            with server_process(args.model, *flags) as server:
                runs.append(timed_answer(server.port, prompt))
            first, wait, _ = runs[-1]
            size = sum(uncache(Path(folder))) / 1e6
            print(f"| {name} | {first:.2f} s | {wait * 1000:.0f} ms | {size:.0f} MB |", flush=True)
    if runs[0][2] != runs[1][2]:
        raise SystemExit("The cache changed the answer.")
    print(f"\n{runs[0][0] / runs[1][0]:.0f} times sooner")


if __name__ == "__main__":
    main()
