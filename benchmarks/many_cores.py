"""Calculates a step's speed on more cores than this machine has.

python -m benchmarks.many_cores [--cores 16 64] [--gigabytes-a-second 200]

The model divides its work as it would for that many threads, and one thread runs and times every
task. A job then takes as long as its busiest core would, plus a hand-over. What lies between jobs
is serial. No step is faster than the memory can deliver the weights.
"""

import argparse
import contextlib
import heapq
from statistics import median

from benchmarks.profile_ops import make_step, touch
from tests.support.real_models import SMOLLM2_360M
from tokenmill.checkpoint.source import ModelSource
from tokenmill.engine.step import Step
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.models import open_model
from tokenmill.runner.runner import NativeRunner

SHAPES = {"solo": "1x1@96", "batch": "16x1@192", "prefill": "1x384@0"}
HAND_OVER_SECONDS = 3e-6  # Assumed: a few cache lines cross the chip for each job.
ENGINE_SECONDS = 3e-4  # Between native calls, as benchmarks/engine_overhead.py measures it.


def busiest_core(tasks: list[float], cores: int) -> float:
    loads = [0.0] * cores
    for seconds in tasks:
        heapq.heapreplace(loads, loads[0] + seconds)
    return max(loads)


def calculate(runner: NativeRunner, step: Step, cores: int) -> tuple[float, float, float, float]:
    """Seconds on one core, their serial part, a job's usual tasks, and seconds on all cores."""
    total, jobs = runner.model.time_tasks(step)
    total += ENGINE_SECONDS
    jobs = [tasks for tasks in jobs if len(tasks) > 1]
    serial = total - sum(map(sum, jobs))
    parallel = sum(busiest_core(tasks, cores) + HAND_OVER_SECONDS for tasks in jobs)
    return total, serial, median(map(len, jobs)), serial + parallel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_360M)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--gigabytes-a-second", type=float, default=200, help="of the memory")
    args = parser.parse_args()
    model = open_model(ModelSource(args.model))
    print("| Step | Cores | Serial share | Tasks in a job | Times one core | Bound by |")
    print("|---|---|---|---|---|---|")
    for cores in args.cores:
        options = RunnerOptions(
            max_model_len=512, quantization=args.quantization, threads=cores, may_screen=False
        )
        runner = load_runner(model.record(512), model.vocab_size, options)
        reading = runner.step_bytes / (args.gigabytes_a_second * 1e9)
        with contextlib.closing(runner):
            for name, shape in SHAPES.items():
                step = make_step(shape, runner)
                touch(runner, step)
                rounds = [calculate(runner, step, cores) for _ in range(3)]
                total, serial, tasks, seconds = min(rounds, key=lambda each: each[-1])
                bound = "memory" if reading + serial > seconds else "cores"
                speed = total / max(seconds, reading + serial)
                print(f"| {name} | {cores} | {serial / total:.1%} | {tasks:.0f}", end=" ")
                print(f"| {speed:.1f} | {bound} |", flush=True)


if __name__ == "__main__":
    main()
