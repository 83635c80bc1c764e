"""The workloads on ik_llama.cpp's own `llama-batched-bench`, which the user supplies.

There is no HTTP, sampling or detokenising, and it cannot express a shared prefix. Repacking at run
time helps some cases and slows others, so each gets the better of the two.
"""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.workloads import STANDARD

WORKLOADS = [name for name, workload in STANDARD.items() if not workload.shared]


def tokens_per_second(program: Path, file: Path, threads: int, name: str) -> float:
    w = STANDARD[name]
    streams = w.concurrency * w.n
    command = [program.resolve(), "-m", file, "-t", threads, "-c", 4096, "-npl", streams]
    command += ["-npp", w.prompt, "-ntg", max(w.output - 1, 1), *["-pps"] * (w.n > 1)]

    def run(*flags: str) -> float:
        with tempfile.TemporaryDirectory() as folder:  # It leaves a log where it runs.
            text = subprocess.check_output(
                [*map(str, command), *flags], cwd=folder, stderr=subprocess.STDOUT, errors="replace"
            )
        cells = [line for line in text.splitlines() if line.startswith("|")][-1].split("|")
        prompt_rate, total_seconds = float(cells[6]), float(cells[9])
        return prompt_rate if w.output == 1 else streams * w.output / total_seconds

    return max(run(), run("-rtr"))
