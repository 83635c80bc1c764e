"""Flags that choose a data set, shared by `serve`, `throughput` and `latency`."""

import argparse
import logging
import random
from pathlib import Path

from tqdm import tqdm

from tokenmill.bench.workload.files import CustomDataset, ShareGPTDataset
from tokenmill.bench.workload.samples import Sample, oversample
from tokenmill.bench.workload.synthetic import PrefixRepetitionDataset, RandomDataset
from tokenmill.cli import values
from tokenmill.exceptions import TokenmillError
from tokenmill.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Dataset = RandomDataset | PrefixRepetitionDataset | ShareGPTDataset | CustomDataset

_FROM_EACH_ROW = -1
_ratio = values.number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
_row_length = values.number(int, "a whole number above 0, or -1", lambda n: n > 0 or n == -1)


def add_workload_flags(parser: argparse.ArgumentParser, random_input_len: int = 1024) -> None:
    add = parser.add_argument_group("data set").add_argument
    names = ["random", "sharegpt", "custom", "prefix_repetition"]
    add(
        "--dataset-name",
        type=lambda name: name.replace("random-rerank", "random"),  # The backend makes the query.
        choices=names,
        help="default: random, or sharegpt if a file is given",
    )
    add("--dataset-path", type=Path, metavar="FILE", help="for sharegpt and custom")
    add("--input-len", type=values.positive_count, metavar="N", help="same as --random-input-len")
    add("--output-len", type=values.positive_count, metavar="N", help="overrides the data set's")
    add("--no-oversample", action="store_true", help="do not top up a file with too few rows")
    add("--disable-shuffle", action="store_true", help="keep the data set's order")
    add("--skip-chat-template", action="store_true", help="send custom prompts as they are")
    for flag, kind, default, meaning in (
        ("--random-input-len", values.positive_count, random_input_len, "with special tokens"),
        ("--random-output-len", values.positive_count, 128, "tokens to generate"),
        ("--random-prefix-len", values.count, 0, "shared tokens, added to every prompt"),
        ("--random-range-ratio", _ratio, 0, "how far lengths vary either way"),
        ("--sharegpt-output-len", values.positive_count, None, "in place of the answer's length"),
        ("--custom-output-len", _row_length, 256, "-1 reads each row's output_tokens"),
        ("--prefix-repetition-prefix-len", values.count, 256, "shared tokens"),
        ("--prefix-repetition-suffix-len", values.positive_count, 256, "each prompt's own tokens"),
        ("--prefix-repetition-num-prefixes", values.positive_count, 10, "different prefixes"),
        ("--prefix-repetition-output-len", values.positive_count, 128, "tokens to generate"),
    ):
        shown = "" if default is None else " (default: %(default)s)"
        add(flag, type=kind, default=default, metavar="N", help=meaning + shown)
    parser.add_argument("--disable-tqdm", action="store_true", help="show no progress bars")


def dataset_name(args: argparse.Namespace) -> str:
    name: str = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
    return name


def dataset_from(args: argparse.Namespace, server_applies_template: bool = False) -> Dataset:
    name, shuffle = dataset_name(args), not args.disable_shuffle
    reads_file = name in ("sharegpt", "custom")
    if reads_file and args.dataset_path is None:
        raise TokenmillError(f"--dataset-name {name} needs --dataset-path")
    if args.dataset_path is not None and not reads_file:
        raise TokenmillError(
            f"--dataset-name {name} reads no file; did you mean sharegpt or custom?"
        )
    if args.input_len and name != "random":
        logger.warning("--input-len has no effect on the %s data set", name)
    match name:
        case "sharegpt":
            output_len = args.output_len or args.sharegpt_output_len
            return ShareGPTDataset(args.dataset_path, output_len, shuffle)
        case "custom":
            output_len = args.output_len or args.custom_output_len
            return CustomDataset(
                args.dataset_path,
                output_len=None if output_len == _FROM_EACH_ROW else output_len,
                apply_chat_template=not (args.skip_chat_template or server_applies_template),
                shuffle=shuffle,
            )
        case "prefix_repetition":
            return PrefixRepetitionDataset(
                prefix_len=args.prefix_repetition_prefix_len,
                suffix_len=args.prefix_repetition_suffix_len,
                num_prefixes=args.prefix_repetition_num_prefixes,
                output_len=args.output_len or args.prefix_repetition_output_len,
                shuffle=shuffle,
            )
        case _:
            return RandomDataset(
                input_len=args.input_len or args.random_input_len,
                output_len=args.output_len or args.random_output_len,
                prefix_len=args.random_prefix_len,
                range_ratio=args.random_range_ratio,
            )


def draw_samples(
    dataset: Dataset, tokenizer: Tokenizer, count: int, args: argparse.Namespace
) -> list[Sample]:
    rng = random.Random(args.seed or 0)
    drawn = dataset.samples(tokenizer, count, rng)
    samples = list(tqdm(drawn, "Prompts", count, leave=False, disable=args.disable_tqdm, delay=1))
    if len(samples) == count:
        return samples
    if args.dataset_path is None or args.no_oversample:
        logger.warning("the data set gives %d of the %d prompts asked for", len(samples), count)
        return samples
    logger.warning(
        "%s gives %d prompts, so some repeat and may hit the prefix cache",
        args.dataset_path,
        len(samples),
    )
    return oversample(samples, count, rng)
