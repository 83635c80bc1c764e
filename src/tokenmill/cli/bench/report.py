"""`tokenmill bench report`."""

import argparse
from pathlib import Path

from tokenmill.bench.report.page import render_page
from tokenmill.bench.report.runs import read_runs
from tokenmill.bench.results import require_writable, write_text
from tokenmill.exceptions import TokenmillError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="RESULT", help="a file saved by tokenmill or vLLM")
    add(
        "-o",
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="default: %(default)s",
    )
    add("--title", default="Benchmark report", help="the page's heading")


def run(args: argparse.Namespace) -> int:
    if args.output.suffix in (".json", ".jsonl") or args.output.resolve() in map(
        Path.resolve, args.results
    ):
        raise TokenmillError(f"the page would replace a result, {args.output}; choose another -o")
    runs = read_runs(*args.results)
    require_writable(args.output)
    write_text(args.output, render_page(runs, args.title))
    print(f"Wrote {args.output}, with {len(runs)} run{'s' * (len(runs) != 1)}")
    return 0
