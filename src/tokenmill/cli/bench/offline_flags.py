"""What `throughput` and `latency` share: an engine, a workload and a result file."""

import argparse
from pathlib import Path
from typing import Any

from tokenmill.bench.offline import OfflineBatch
from tokenmill.bench.results import new_result, require_writable, save_result
from tokenmill.cli import values
from tokenmill.cli.bench.workload_flags import (
    add_workload_flags,
    dataset_from,
    dataset_name,
    draw_samples,
)
from tokenmill.config.flags import add_engine_flags, engine_args_from


def add_offline_flags(parser: argparse.ArgumentParser, random_input_len: int) -> None:
    add = parser.add_argument
    add("--n", type=values.positive_count, default=1, help="choices for each prompt (default: 1)")
    add(
        "--disable-detokenize", action="store_true", help="leave the making of text out of the time"
    )
    add("--output-json", type=Path, metavar="FILE", help="save the result")
    add("--label", help="names the run in reports")
    add_workload_flags(parser, random_input_len)
    add_engine_flags(parser)


def load_batch(args: argparse.Namespace, num_prompts: int) -> OfflineBatch:
    from tokenmill.api.llm import LLM  # The other commands run without the engine.

    dataset = dataset_from(args)
    if args.output_json:
        require_writable(args.output_json)
    llm = LLM.from_engine_args(engine_args_from(args))
    samples = draw_samples(dataset, llm.get_tokenizer(), num_prompts, args)
    return OfflineBatch(llm, samples, args.n, detokenize=not args.disable_detokenize)


def save_offline_result(args: argparse.Namespace, figures: dict[str, Any]) -> None:
    if args.output_json:
        result = new_result(args.benchmark, args.model_tag or args.model)
        setup = {"label": args.label, "dataset_name": dataset_name(args)}
        save_result(result | setup | figures, args.output_json)
