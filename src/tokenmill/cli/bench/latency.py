"""`tokenmill bench latency`."""

import argparse
import signal

from tokenmill.bench.offline import measure_latency
from tokenmill.cli import values
from tokenmill.cli.bench.offline_flags import add_offline_flags, load_batch, save_offline_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--batch-size", type=values.positive_count, default=8, metavar="N", help="default: 8")
    add("--num-iters", type=values.positive_count, default=30, metavar="N", help="default: 30")
    add("--num-iters-warmup", type=values.count, default=10, metavar="N", help="default: 10")
    add_offline_flags(parser, random_input_len=32)
    parser.set_defaults(enable_prefix_caching=False)  # Every iteration has the same prompts.


def run(args: argparse.Namespace) -> int:
    batch = load_batch(args, args.batch_size)
    figures = measure_latency(batch, args.num_iters_warmup, args.num_iters, not args.disable_tqdm)
    save_offline_result(args, figures)
    print(f"Avg latency: {figures['avg_latency']:.6f} seconds")
    print(f"Std latency: {figures['std_latency']:.6f} seconds")
    for percentile, latency in figures["percentiles"].items():
        print(f"{percentile}% percentile latency: {latency:.6f} seconds")
    return 128 + signal.SIGINT if figures["unfinished"] else 0
