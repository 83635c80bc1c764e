"""Long runs of the simulator: python -m tests.sim --count 100000"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from tqdm import trange

from tests.sim.simulator import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many seeds")
    parser.add_argument("--real", action="store_true", help="use the kernels, on a tiny model")
    args = parser.parse_args()

    runner = _real_runner() if args.real else None
    marks = Counter()
    for seed in trange(args.first, args.first + args.count, unit="seed", disable=None):
        marks += simulate(seed, runner)
    print(f"{args.count} seeds passed.")
    for name, count in sorted(marks.items()):
        print(f"{count:>12,}  {name}")


def _real_runner():
    from tests.support.tiny_model import make_tiny_llama
    from tokenmill.api.loading import load_model
    from tokenmill.config import EngineArgs

    with tempfile.TemporaryDirectory() as folder:
        return load_model(EngineArgs(make_tiny_llama(Path(folder)))).runner


if __name__ == "__main__":
    main()
