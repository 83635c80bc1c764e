"""`tokenmill bench throughput`."""

import argparse

from tokenmill.bench.offline import measure_throughput
from tokenmill.cli import values
from tokenmill.cli.bench.offline_flags import add_offline_flags, load_batch, save_offline_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--num-prompts", type=values.positive_count, default=1000, metavar="N", help="default: 1000"
    )
    add("--backend", choices=["vllm"], help=argparse.SUPPRESS)
    add_offline_flags(parser, random_input_len=1024)


def run(args: argparse.Namespace) -> int:
    figures = measure_throughput(load_batch(args, args.num_prompts), not args.disable_tqdm)
    save_offline_result(args, figures)
    print(
        f"Throughput: {figures['requests_per_second']:.2f} requests/s, "
        f"{figures['tokens_per_second']:.2f} total tokens/s, "
        f"{figures['output_throughput']:.2f} output tokens/s"
    )
    print(f"Total num prompt tokens:  {figures['total_input_tokens']}")
    print(f"Total num output tokens:  {figures['total_output_tokens']}")
    return 0
