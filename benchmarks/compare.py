"""tokenmill over HTTP beside llama.cpp, and optionally other peers, in alternating rounds.

    python -m benchmarks.compare --llama-python PYTHON
    python -m benchmarks.compare --llama-python PYTHON --formats Q4_K_M

A format in capitals is a GGUF file, which every side then runs. `int4:Q4_K_M` sets one of
tokenmill's own formats against a file. In `int8@Q8_0`, tokenmill converts the file that the others
run as it is.
Run it from the repository's root with nothing else running. docs/measurements.md has the method.
"""

import argparse
import contextlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.ceilings import Ceilings
from benchmarks.chart import ratio_chart
from benchmarks.family_files import MAKERS, shallow_name
from benchmarks.peers.gguf_files import gguf_file
from benchmarks.peers.ik_speed import SETTINGS
from benchmarks.sides import (
    PAIRINGS,
    Start,
    difference_side,
    ik_side,
    pairing,
    peer_side,
    tokenmill_side,
)
from benchmarks.widths import LAYERS
from tests.support.real_models import SMOLLM2_360M
from tokenmill.runner import host
from tokenmill.runner.runtime import choose_target

# For each column, our figure and theirs in each round.
Pairs = dict[str, list[tuple[float, float]]]


def side_arguments(description: str | None, rounds: int) -> argparse.ArgumentParser:
    """The flags that say who runs, and how often."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--llama-python", default=sys.executable, help="has llama-cpp-python and gguf"
    )
    parser.add_argument("--openvino-python", default=sys.executable, help="has openvino-genai")
    parser.add_argument("--openvino-model", help="an fp16 export; adds OpenVINO beside 16-bit")
    parser.add_argument(
        "--ik-bench",
        type=Path,
        help="ik_llama.cpp's llama-batched-bench; a mixture needs llama-bench beside it",
    )
    parser.add_argument(
        "--ik-settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="those to try"
    )
    parser.add_argument("--only-ik", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--dtype", default="auto", help="float32 runs the float kernels")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = side_arguments(__doc__, rounds=3)
    parser.add_argument("--model", default=SMOLLM2_360M)
    parser.add_argument("--formats", nargs="+", default=list(PAIRINGS))
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.NAMES, default=list(workloads.STANDARD)
    )
    return parser.parse_args()


def make_sides(args: argparse.Namespace, source: str, name: str) -> tuple[str, dict[str, Start]]:
    """The model that tokenmill loads, and every side."""
    name, _, against = name.partition(":")
    quantization, llama_format = pairing(name)
    llama_format = against or llama_format
    is_file = name not in PAIRINGS
    subprocess.run(
        [args.llama_python, "-m", "benchmarks.peers.gguf_files", source, llama_format],
        check=True,
        stdout=sys.stderr,
    )
    file = gguf_file(source, llama_format)
    model = str(file) if is_file else source
    if not is_file and args.model in MAKERS:
        model = str(gguf_file(source, "BF16"))
    peer = "llama.cpp" if is_file else llama_format
    threads = ["--threads", args.threads]
    starts = {
        "ours": tokenmill_side(model, quantization, *threads, "--dtype", args.dtype),
    }
    if not args.only_ik:
        longest = max(workloads.LONG.get(each, 2000) for each in args.workloads)
        starts[peer] = peer_side(
            args.llama_python, "llama_speed", source, llama_format, *threads, "--longest", longest
        )
    shallow_file = None
    if source in LAYERS:
        _, shallow = make_sides(args, shallow_name(source), f"{name}:{against}")
        starts = {side: difference_side(start, shallow[side]) for side, start in starts.items()}
        shallow_file = gguf_file(shallow_name(source), llama_format)
    if args.ik_bench:  # It takes its own difference, so that both files run on one setting.
        starts["ik_llama.cpp" if is_file else f"ik_llama.cpp's {llama_format}"] = ik_side(
            args.ik_bench, file, args.threads, args.ik_settings, shallow_file
        )
    if args.openvino_model and name == "16-bit":
        starts["OpenVINO"] = peer_side(
            args.openvino_python, "openvino_speed", args.openvino_model, *threads
        )
    return model, starts


def compare_format(args: argparse.Namespace, name: str, limits: Pairs) -> dict[str, Pairs]:
    model, starts = make_sides(args, args.model, name)
    name = name.partition(":")[0]
    quantization, _ = pairing(name)
    ceilings = Ceilings(model, args.dtype, quantization, args.threads)
    bounded = ("solo", "prefill") if name == "16-bit" else ("solo",)
    results: dict[str, Pairs] = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        sides = {side: stack.enter_context(start) for side, start in starts.items()}
        for number in range(args.rounds):
            for workload in args.workloads:
                figures = {}
                for side in reversed(sides) if number % 2 else sides:
                    figures[side] = sides[side](workload)
                    if side == "ours" and workload in bounded and args.model not in LAYERS:
                        measured = ceilings.measure(workload, figures[side][workload])
                        limits[f"{name} {workload}"].append(measured)
                print(f"round {number + 1}, {name}: {figures}", file=sys.stderr)
                for column, ours in figures.pop("ours").items():
                    for peer, theirs in figures.items():
                        if column in theirs:
                            results[f"{name} against {peer}"][column].append((ours, theirs[column]))
    return results


def ratio(pairs: list[tuple[float, float]]) -> float:
    return median(ours / theirs for ours, theirs in pairs)


def medians(pairs: list[tuple[float, float]]) -> str:
    return " / ".join(f"{m:,.{int(m < 100)}f}" for m in map(median, zip(*pairs, strict=True)))


def cell(pairs: list[tuple[float, float]]) -> str:
    return f"**{ratio(pairs):.2f}** ({medians(pairs)})"


def main() -> None:
    args = parse_arguments()
    results: dict[str, Pairs] = {}
    limits: Pairs = defaultdict(list)
    for name in args.formats:
        results |= compare_format(args, name, limits)

    print(f"{args.model}, {args.threads} threads, {choose_target()}, {args.rounds} rounds.")
    print("The median ratio, then the median tokens a second: ours / theirs.\n")
    columns = list(next(iter(results.values())))
    print("| |", " | ".join(columns), "|\n|" + "---|" * (len(columns) + 1))
    for row, cells in results.items():
        texts = (cell(cells[column]) if column in cells else "" for column in columns)
        print(f"| {row} |", " | ".join(texts), "|")
    for column, pairs in limits.items():
        limit = (
            "read bandwidth, in GB/s"
            if column.endswith("solo")
            else "fp32 multiply-add peak, in GFLOP/s"
        )
        print(f"\n{column}: {ratio(pairs):.0%} of the {limit} ({medians(pairs)})")
    if args.chart:
        ratios = {row: {c: ratio(p) for c, p in cells.items()} for row, cells in results.items()}
        title = f"tokenmill's speed as a multiple of the peer's: {args.model.rpartition('/')[2]}"
        args.chart.write_text(ratio_chart(title, ratios))


if __name__ == "__main__":
    main()
