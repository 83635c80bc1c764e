"""The tables in which every engine is given the same GGUF file, from benchmarks.compare.

    python -m benchmarks.same_file --llama-python PYTHON --ik-bench PATH [--tables TABLE...]

It makes the files that it lacks. In the table `converted`, tokenmill rounds the file to its int8.
"""

import argparse
from collections import defaultdict
from typing import NamedTuple

from benchmarks import compare, family_files
from benchmarks.chart import ratio_chart
from tests.support.real_models import SMOLLM2_360M
from tokenmill.runner.runtime import choose_target

SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Run(NamedTuple):
    model: str
    format: str
    workloads: tuple[str, ...]


TABLES = {
    "headline": [
        Run(SMOLLM2_1_7B, "Q4_K_M", ("solo", "prefill", "fanout")),
        Run(SMOLLM2_1_7B, "Q8_0", ("prefill",)),
        Run(SMOLLM2_360M, "Q8_0", ("batch",)),
    ],
    "converted": [
        Run(SMOLLM2_1_7B, "int8@Q8_0", ("prefill",)),
        Run(SMOLLM2_360M, "int8@Q8_0", ("batch",)),
    ],
    "mixture": [Run("granite-moe", form, ("solo", "prefill")) for form in ("Q4_K_M", "Q8_0")],
    "long": [
        Run("heads-64", "Q8_0", ("8k", "16k")),  # Its width does not suit Q4_K.
        Run("heads-128", "Q4_K_M", ("8k", "16k")),
        Run("heads-256", "Q4_K_M", ("8k", "16k")),
    ],
}


def measure(run: Run, flags: argparse.Namespace) -> dict[str, dict[str, compare.Pairs]]:
    """Prints a row for each workload. Gives each peer's pairs of figures, by row."""
    if run.model in family_files.MAKERS:
        family_files.make_missing(run.model)
    args = argparse.Namespace(**vars(flags), model=run.model, workloads=run.workloads)
    label = run.model.rpartition("/")[2].removeprefix("SmolLM2-").removesuffix("-Instruct")
    rows = defaultdict(dict)
    for title, columns in compare.compare_format(args, run.format, defaultdict(list)).items():
        for column, pairs in columns.items():
            rows[f"{label} {run.format}, {column}"][title.rpartition(" ")[2]] = pairs
    for row, peers in rows.items():
        cells = (f"{peer} {compare.cell(pairs)}" for peer, pairs in sorted(peers.items()))
        print(f"| {row} |", " | ".join(cells), "|", flush=True)
    return rows


def main() -> None:
    parser = compare.side_arguments(__doc__, rounds=5)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args = parser.parse_args()
    if args.chart and "headline" not in args.tables:
        parser.error("--chart draws the headline, which --tables leaves out")
    print(f"{args.threads} threads, {choose_target()}, {args.rounds} rounds.")
    for table in args.tables:
        print(f"\n{table}: the median ratio, then the median tokens a second, ours / theirs.")
        rows = {}
        for run in TABLES[table]:
            rows |= measure(run, args)
        if args.chart and table == "headline":
            ratios = defaultdict(dict)
            for row, peers in rows.items():
                for peer, pairs in sorted(peers.items()):
                    ratios[peer][row] = compare.ratio(pairs)
            title = "tokenmill's speed as a multiple of the peer's, on the same file of SmolLM2"
            args.chart.write_text(ratio_chart(title, ratios))


if __name__ == "__main__":
    main()
