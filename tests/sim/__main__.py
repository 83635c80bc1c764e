"""Long runs of the simulator, on every core: python -m tests.sim --count 100000"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from tests.sim.simulator import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many seeds")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="default: all cores")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--real", action="store_true", help="use the kernels, in one process")
    kinds.add_argument("--pooling", action="store_true", help="simulate pooling models")
    parser.add_argument(
        "--disk", action="store_true", help="short scenarios that crowd a disk cache"
    )
    parser.add_argument(
        "--spans",
        action="store_true",
        help="add pictures and sounds; with --pooling, a tower alone",
    )
    parser.add_argument("--grammars", action="store_true", help="constrain most requests")
    parser.add_argument("--head", action="store_true", help="give the model a drafting head")
    args = parser.parse_args()
    if args.head and (args.real or args.pooling):
        parser.error("--head is for the fake runner, and for models that generate")

    seeds = range(args.first, args.first + args.count)
    run = functools.partial(
        _try_seed,
        pooling=args.pooling,
        disk=args.disk,
        spans=args.spans,
        grammars=args.grammars,
        head=args.head,
    )
    if args.real or min(args.processes, args.count) == 1:
        runner = _real_runner() if args.real else None
        _report(map(functools.partial(run, real_runner=runner), seeds), args.count)
    else:
        with multiprocessing.Pool(args.processes) as pool:
            _report(pool.imap(run, seeds, chunksize=50), args.count)


def _try_seed(seed, **options):
    """A long run goes on after a failure."""
    try:
        return simulate(seed, **options)
    except Exception:
        traceback.print_exc()
        return Counter({"failed seeds": 1})


def _report(results, count):
    marks = Counter()
    for each in tqdm(results, total=count, unit="seed", mininterval=5):
        marks += each
    num_failed = marks.pop("failed seeds", 0)
    print(f"{count - num_failed:,} seeds passed, and {num_failed:,} failed.")
    for name, total in sorted(marks.items()):
        print(f"{total:>12,}  {name}")
    sys.exit(num_failed > 0)


def _real_runner():
    from tests.support.tiny_model import make_tiny_llama
    from tokenmill.config import EngineArgs
    from tokenmill.loading import load_model

    with tempfile.TemporaryDirectory() as folder:
        return load_model(EngineArgs(make_tiny_llama(Path(folder)))).runner


if __name__ == "__main__":
    main()
