"""The workloads on ik_llama.cpp's own benchmark programs, which the user supplies.

There is no HTTP, sampling or detokenising, and they cannot express a shared prefix. No one setting
is best everywhere, so a workload's first round tries each, and each later round the faster half.

`llama-batched-bench` feeds token 0 throughout, so a mixture would use the same few experts for
every row. A mixture runs on `llama-bench`, which draws its tokens but has only one stream.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import LONG, LONG_OUTPUT, STANDARD, Workload, context_size, difference
from tokenmill.checkpoint.gguf.header import read_header


class Setting(NamedTuple):
    repacks: bool
    key_type: str  # q8_0 is coarser than tokenmill's 16 bits.


SETTINGS = {
    "plain": Setting(False, "f16"),
    "rtr": Setting(True, "f16"),
    "q8": Setting(False, "q8_0"),
    "rtr+q8": Setting(True, "q8_0"),
}


class IkBench:
    """Given a `shallow` file too, it times the layers that `file` has more."""

    def __init__(
        self,
        batched_bench: Path,
        file: Path,
        threads: int,
        names: Sequence[str],
        shallow: Path | None = None,
    ) -> None:
        metadata = read_header(file).metadata
        self._is_mixture = bool(metadata.get(f"{metadata['general.architecture']}.expert_count"))
        program = batched_bench.with_name("llama-bench") if self._is_mixture else batched_bench
        self._command = [program.resolve(), "-m", file.resolve(), "-t", threads]
        self._shallow = shallow and IkBench(batched_bench, shallow, threads, names)
        self._names = list(names)
        self._fastest: dict[str, list[str]] = {}

    def measure(self, name: str) -> dict[str, float]:
        w = STANDARD.get(name) or Workload(prompt=LONG[name], output=LONG_OUTPUT + 1)
        if w.shared or (self._is_mixture and w.concurrency * w.n > 1):
            return {}
        names = self._fastest.get(name, self._names)
        tried = {each: self._run(name, w, SETTINGS[each]) for each in names}
        winners = {c: max(tried, key=lambda each: tried[each][c]) for c in tried[names[0]]}
        print(f"ik_llama.cpp: {tried}", file=sys.stderr)
        kept = max(1, len(names) // 2)
        leaders = [sorted(names, key=lambda each: -tried[each][c])[:kept] for c in winners]
        self._fastest[name] = [each for each in names if any(each in best for best in leaders)]
        return {column: tried[each][column] for column, each in winners.items()}

    def _run(self, name: str, w: Workload, setting: Setting) -> dict[str, float]:
        rates = (self._run_single if self._is_mixture else self._run_batched)(name, w, setting)
        return difference(rates, self._shallow._run(name, w, setting)) if self._shallow else rates

    def _run_batched(self, name: str, w: Workload, setting: Setting) -> dict[str, float]:
        streams = w.concurrency * w.n
        flags = ["-ctk", setting.key_type, *["-rtr"] * setting.repacks, *["-pps"] * (w.n > 1)]
        flags += ["-c", context_size(w.prompt) if name in LONG else 4096, "-npl", streams]
        text = self._output(*flags, "-npp", w.prompt, "-ntg", max(w.output - 1, 1))
        cells = [line for line in text.splitlines() if line.startswith("|")][-1].split("|")
        prompt_rate, output_rate, total_seconds = (float(cells[i]) for i in (6, 8, 9))
        if name in LONG:
            return {f"prefill {name}": prompt_rate, f"solo {name}": output_rate}
        return {name: prompt_rate if w.output == 1 else streams * w.output / total_seconds}

    def _run_single(self, name: str, w: Workload, setting: Setting) -> dict[str, float]:
        flags = ["-ctk", setting.key_type, "-rtr", int(setting.repacks), "-r", w.repeats]

        def seconds(*test: object) -> float:
            text = self._output(*flags, "-o", "json", "-n", 0, *test, stderr=subprocess.DEVNULL)
            (result,) = json.loads(text[text.index("[\n") :])
            return result["avg_ns"] / 1e9

        both = f"{w.prompt},{w.output - 1}"
        if name in LONG:
            return {
                f"prefill {name}": w.prompt / seconds("-p", w.prompt),
                f"solo {name}": LONG_OUTPUT / seconds("-p", 0, "-gp", both),
            }
        if w.output == 1:
            return {name: w.prompt / seconds("-p", w.prompt)}
        return {name: w.output / seconds("-p", 0, "-pg", both)}

    def _output(self, *flags: object, stderr: int = subprocess.STDOUT) -> str:
        command = [str(word) for word in (*self._command, *flags)]
        with tempfile.TemporaryDirectory() as folder:  # It leaves a log where it runs.
            return subprocess.check_output(command, cwd=folder, stderr=stderr, errors="replace")
