"""This tree beside another release: the bits of answers, speed and launch time.

    python -m benchmarks.release --python PYTHON [bits] [speed] [launch]

PYTHON has the other release installed. Time nothing while anything else runs.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import workloads
from tests.models.cases import CASES, LENGTH
from tests.models.conftest import save_random_model
from tests.models.gguf.converter import convert
from tests.models.gguf.test_translation import SELF_CONTAINED
from tests.support.gguf_model import write_tiny_llama
from tests.support.real_models import MINILM, MS_MARCO_MINILM, SMOLLM2_135M

FORMATS = {
    "16-bit": {},
    "float32": {"dtype": "float32"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
ROOT = Path(__file__).parents[1]


def environment(python: str) -> dict[str, str]:
    """The other release must not find this tree's package."""
    return {k: v for k, v in os.environ.items() if k != "PYTHONPATH" or python is sys.executable}


@contextlib.contextmanager
def worker(python: str) -> Iterator[Callable[..., Any]]:
    command = [python, "-m", "benchmarks.peers.tokenmill_worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment(python), **pipes) as process:

        def call(*words: object) -> Any:
            print(json.dumps(words), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def bits(args: argparse.Namespace) -> None:
    """Tokens and logprobs, for every family, stored type, format and target that both sides run."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        worker(sys.executable) as ours,
        worker(args.python) as theirs,
    ):
        print(f"Version {ours('version')} against {theirs('version')}.")
        models = [args.model]
        for index, (case, settings) in enumerate(CASES.items()):
            dtype = ("bfloat16", "float16", "float32")[index % 3]
            folder = Path(scratch, f"{case}-{dtype}")
            folder.mkdir()
            save_random_model(folder, settings, dtype)
            models.append(str(folder))
            if case in SELF_CONTAINED:
                file = Path(scratch, f"{case}.gguf")
                models.append(str(convert(folder, file, settings=SELF_CONTAINED[case])))
        models += [str(write_tiny_llama(Path(scratch, "every-type.gguf"))), MINILM, MS_MARCO_MINILM]
        compared, differing, old_targets = 0, [], theirs("targets")
        for model, name, target in itertools.product(models, FORMATS, ours("targets")):
            if not model.startswith(scratch) and target == "portable":  # That would take minutes.
                continue
            options = FORMATS[name] | {"max_model_len": LENGTH, "skip_tokenizer_init": True}
            # Targets agree with each other, so a new one is compared with the release's best.
            if not theirs("load", model, target if target in old_targets else "", options):
                continue
            compared += 1
            if not ours("load", model, target, options) or ours("answers") != theirs("answers"):
                differing.append(f"{Path(model).name} {name} {target}")
    print(f"{compared - len(differing)} of {compared} have the same bits.", *differing, sep="\n")
    if differing or not compared:
        raise SystemExit(1)


def speed(args: argparse.Namespace) -> None:
    with worker(sys.executable) as ours, worker(args.python) as theirs:
        for name in args.formats:
            for side in ours, theirs:
                side("load", args.model, args.target, FORMATS[name] | {"speculation": False})
            for workload in args.workloads:
                ratios = []
                for number in range(args.rounds):
                    order = (ours, theirs) if number % 2 else (theirs, ours)
                    rates = {side: side("measure", workload) for side in order}
                    ratios.append(rates[ours] / rates[theirs])
                spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
                print(
                    f"{name} {workload}: {median(ratios):.3f} times as fast ({spread})", flush=True
                )


def launch(args: argparse.Namespace) -> None:
    def seconds(python: str, flags: list[str]) -> float:
        command = [python, "-m", "tokenmill", "run", args.model, "Hi", "--max-tokens=1", *flags]
        start = time.perf_counter()
        quiet = {"stdin": subprocess.DEVNULL, "capture_output": True}
        subprocess.run(command, env=environment(python), check=True, **quiet)
        return time.perf_counter() - start

    for name in args.formats:
        flags = [f"--{key}={value}" for key, value in FORMATS[name].items()]
        pairs = [
            (seconds(sys.executable, flags), seconds(args.python, flags))
            for _ in range(3 * args.rounds)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        print(f"{name} launch: {ours:.2f} s against {theirs:.2f} s", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (bits, speed, launch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--python", required=True, help="has the other release")
    parser.add_argument("--model", default=SMOLLM2_135M)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["16-bit", "int8", "int4"])
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.STANDARD, default=list(workloads.STANDARD)
    )
    parser.add_argument("--target", default="", help="holds both sides to these kernels")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
