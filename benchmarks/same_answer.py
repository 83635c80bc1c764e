"""Long checks that the disk cache changes no answer.

python -m benchmarks.same_answer simulator [--seeds 1000000]
python -m benchmarks.same_answer kernels [--answers 20000] [--model MODEL ...]

The first runs the simulator's disk scenarios. The second runs crowds through `LLMEngine` with a
small pool, forks, priorities, restarts and damaged files, by default on a dense, a windowed and a
recurrent model of random weights. The exit status is 1 if an answer differs from its run alone.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.models.cases import CASES
from tests.models.conftest import save_random_model
from tests.support.disk_crowd import run_crowd


def check_kernels(models: list[str], num_answers: int) -> int:
    num_wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        for model in models:
            path = model
            if model in CASES:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                path = str(save_random_model(folder, CASES[model], "bfloat16").folder)
            counts, seeds = Counter[str](), itertools.count()
            while (counts["right"] + counts["wrong"]) * len(models) < num_answers:
                counts += run_crowd(path, next(seeds))
            num_wrong += counts["wrong"]
            others = ", ".join(f"{n:,} {name}" for name, n in counts.items() if name != "wrong")
            print(f"{model}: {counts['wrong']:,} wrong, {others}", flush=True)
    return int(num_wrong > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=["simulator", "kernels"])
    parser.add_argument("--seeds", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--answers", type=int, default=20_000, help="of all models together")
    parser.add_argument("--model", nargs="+", default=["llama2", "gemma3", "qwen3.5"])
    args = parser.parse_args()
    if args.part == "kernels":
        return check_kernels(args.model, args.answers)
    flags = f"--disk --first {args.first} --count {args.seeds} --processes {args.processes}"
    return subprocess.call([sys.executable, "-m", "tests.sim", *flags.split()])


if __name__ == "__main__":
    sys.exit(main())
