"""The workloads on ik_llama.cpp's own `llama-batched-bench`, which the user supplies.

There is no HTTP, sampling or detokenising, and it cannot express a shared prefix. No one setting is
best everywhere, so a workload's first round tries each, and its later rounds use the fastest.
"""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.workloads import LONG, STANDARD, Workload

# Repacking at run time, and keys in 8 bits, which is coarser than tokenmill's 16.
SETTINGS = [[], ["-rtr"], ["-ctk", "q8_0"], ["-rtr", "-ctk", "q8_0"]]


class BatchedBench:
    def __init__(self, program: Path, file: Path, threads: int) -> None:
        self._command = [program.resolve(), "-m", file, "-t", threads]
        self._settings: dict[str, list[list[str]]] = {}

    def measure(self, name: str) -> dict[str, float]:
        if name in STANDARD and STANDARD[name].shared:
            return {}
        tried = [(self._run(name, flags), flags) for flags in self._settings.get(name, SETTINGS)]
        winners = {c: max(tried, key=lambda run: run[0][c]) for c in tried[0][0]}
        self._settings[name] = [f for f in SETTINGS if any(f == w for _, w in winners.values())]
        return {column: figures[column] for column, (figures, _) in winners.items()}

    def _run(self, name: str, flags: list[str]) -> dict[str, float]:
        w = STANDARD.get(name) or Workload(prompt=LONG[name], output=65)
        streams = w.concurrency * w.n
        command = [*self._command, *flags, "-c", 8192 if name in LONG else 4096, "-npl", streams]
        command += ["-npp", w.prompt, "-ntg", max(w.output - 1, 1), *["-pps"] * (w.n > 1)]
        with tempfile.TemporaryDirectory() as folder:  # It leaves a log where it runs.
            text = subprocess.check_output(
                [*map(str, command)], cwd=folder, stderr=subprocess.STDOUT, errors="replace"
            )
        cells = [line for line in text.splitlines() if line.startswith("|")][-1].split("|")
        prompt_rate, output_rate, total_seconds = (float(cells[i]) for i in (6, 8, 9))
        if name in LONG:
            return {f"prefill {name}": prompt_rate, f"solo {name}": output_rate}
        return {name: prompt_rate if w.output == 1 else streams * w.output / total_seconds}
