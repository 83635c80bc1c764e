"""`tokenmill bench serve`."""

import argparse
import asyncio
import logging
import math
import signal
from pathlib import Path
from typing import Any

from tokenmill.bench.client import ListedModel, Target, connect
from tokenmill.bench.console import printable, result_lines
from tokenmill.bench.figures import METRIC_TITLES, FigureOptions, cache_warnings
from tokenmill.bench.load import LoadPlan
from tokenmill.bench.results import new_result, require_writable, save_result, unused_result_path
from tokenmill.bench.serving import measure_serving
from tokenmill.bench.workload.arrivals import Ramp, arrival_times
from tokenmill.bench.workload.samples import in_batches, new_id_prefix, number_requests
from tokenmill.checkpoint.source import ModelSource
from tokenmill.cli import values
from tokenmill.cli.bench.target_flags import add_target_flags, header_text, target_from
from tokenmill.cli.bench.workload_flags import (
    add_workload_flags,
    dataset_from,
    dataset_name,
    draw_samples,
)
from tokenmill.exceptions import ModelLoadError, TokenmillError
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils.flag_parser import json_object

logger = logging.getLogger(__name__)

_SAMPLING_FIELDS = {
    "temperature": values.finite,
    "top_p": values.finite,
    "top_k": int,
    "min_p": values.finite,
    "frequency_penalty": values.finite,
    "presence_penalty": values.finite,
    "repetition_penalty": values.finite,
}
_percentile = values.number(float, "percentiles from 0 to 100", lambda p: 0 <= p <= 100)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_flags(parser, request_timeout=6 * 3600, with_pooling=True)
    add = parser.add_argument_group("model").add_argument
    add("--served-model-name", metavar="NAME", help="for requests, if it is not --model")
    add("--tokenizer", metavar="MODEL", help="a Hugging Face name or folder, if it is not --model")
    add("--trust-remote-code", action="store_true", help="accepted; no such code is ever run")
    _add_load_flags(parser)
    add_workload_flags(parser)
    _add_sampling_flags(parser)
    _add_result_flags(parser)


def _add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling (default: the server's)").add_argument
    add("--ignore-eos", action="store_true", help="always on for the random data set")
    for name, kind in _SAMPLING_FIELDS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X", help=f"each request's {name}")
    add("--logprobs", type=values.count, metavar="N", help="each request's logprobs")
    add("--extra-body", type=json_object, metavar="JSON", help="more fields for every request")


def _add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("load").add_argument
    add(
        "--num-prompts", type=values.positive_count, default=1000, metavar="N", help="default: 1000"
    )
    add(
        "--request-rate",
        type=values.positive_or_inf,
        default=math.inf,
        metavar="RPS",
        help="requests a second (default: inf, all at once)",
    )
    add(
        "--burstiness",
        type=values.positive_or_inf,
        default=1.0,
        metavar="X",
        help="1 is Poisson (the default), less is burstier, inf is even",
    )
    add(
        "--max-concurrency", type=values.positive_count, metavar="N", help="most requests in flight"
    )
    add(
        "--random-batch-size",
        type=values.positive_count,
        default=1,
        metavar="N",
        help="prompts in each request to embed or rerank (default: 1)",
    )
    add("--ramp-up-strategy", choices=["linear", "exponential"], help="in place of --request-rate")
    add("--ramp-up-start-rps", type=values.positive, metavar="RPS", help="the first rate")
    add("--ramp-up-end-rps", type=values.positive, metavar="RPS", help="the last rate")
    add(
        "--num-warmups", type=values.count, default=0, metavar="N", help="unmeasured requests first"
    )
    add("--seed", type=values.seed, default=0, help="for prompts and arrival times (default: 0)")
    add("--request-id-prefix", type=header_text, metavar="TEXT", help="default: new for each run")


def _add_result_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("result").add_argument
    add(
        "--percentile-metrics",
        type=_metrics,
        default="ttft,tpot,itl",
        metavar="LIST",
        help=f"any of {','.join(METRIC_TITLES)} (default: %(default)s; pooling has only e2el)",
    )
    add("--metric-percentiles", type=_percentiles, default="99", metavar="LIST", help="default: 99")
    add(
        "--goodput",
        type=_goodput_limit,
        nargs="+",
        default=[],
        metavar="METRIC:MS",
        help="limits on ttft, tpot or e2el that a good request meets",
    )
    add("--save-result", action="store_true", help="write a JSON file")
    add(
        "--save-detailed", action="store_true", help="write it with each request's timings and text"
    )
    add("--append-result", action="store_true", help="add to the file in place of replacing it")
    add("--result-dir", type=Path, default=Path(), metavar="FOLDER", help="for the JSON file")
    add("--result-filename", metavar="NAME", help="default: from the label, load, model and time")
    add("--label", help="names the run in its file name and in reports")
    add("--metadata", **values.PAIRS, type=values.key_value, help="is saved with the result")


def run(args: argparse.Namespace) -> int:
    target, rate = target_from(args), _rate(args)
    if args.random_batch_size > 1 and not target.pooling:
        raise TokenmillError("--random-batch-size needs --backend openai-embeddings or vllm-rerank")
    args.skip_chat_template |= bool(target.pooling)
    dataset = dataset_from(args, server_applies_template=target.chat)
    saving = args.save_result or args.save_detailed or args.append_result
    if saving:
        require_writable(args.result_dir / (args.result_filename or "result.json"))

    model = asyncio.run(_find_model(target, args))
    model_id = args.model or model.root or model.id
    tokenizer_id = args.tokenizer or model.root or model_id
    tokenizer = _load_tokenizer(tokenizer_id)
    samples = draw_samples(dataset, tokenizer, args.num_prompts, args)
    num_prompts = len(samples)
    if target.pooling:
        samples = in_batches(samples, args.random_batch_size)
    load = LoadPlan(
        model=model.id,
        requests=number_requests(samples, args.request_id_prefix or new_id_prefix()),
        arrival_times=arrival_times(len(samples), rate, args.burstiness, args.seed),
        max_concurrency=args.max_concurrency,
        extra_body=_extra_body(args, target),
    )
    options = FigureOptions(
        metrics=["e2el"] if target.pooling else args.percentile_metrics,
        percentiles=args.metric_percentiles,
        goodput_limits_ms=dict(args.goodput),
        detailed=args.save_detailed,
        fixed_lengths=bool(load.extra_body.get("ignore_eos")),
    )
    result = new_result("serve", model_id) | _setup(args, tokenizer_id, num_prompts)
    result |= asyncio.run(_measure(target, load, options, tokenizer, args))

    try:
        print(*result_lines(result, options), sep="\n", flush=True)
    finally:  # A closed pipe must not cost the result.
        if saving:
            _save(result, args)
    for warning in result["warnings"] + cache_warnings(result.get("prefix_cache_hit_rate")):
        logger.warning("%s", warning)
    if result["unfinished"]:
        return 128 + signal.SIGINT
    return 0 if result["completed"] else 1


async def _find_model(target: Target, args: argparse.Namespace) -> ListedModel:
    async with connect(target) as client:
        name = args.served_model_name or args.model
        return await client.find_model(name, args.ready_check_timeout_sec)


async def _measure(
    target: Target,
    load: LoadPlan,
    options: FigureOptions,
    tokenizer: Tokenizer,
    args: argparse.Namespace,
) -> dict[str, Any]:
    async with connect(target) as client:
        return await measure_serving(
            client,
            load,
            options,
            tokenizer,
            num_warmups=args.num_warmups,
            show_progress=not args.disable_tqdm,
        )


def _save(result: dict[str, Any], args: argparse.Namespace) -> None:
    if args.result_filename:
        path = args.result_dir / args.result_filename
    else:
        path = unused_result_path(args.result_dir, result)
    # vLLM puts metadata beside the figures. Where the names clash, the figure stays.
    save_result(result["metadata"] | result, path, args.append_result)
    print(f"Saved to {path}")


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        return ModelSource(name, prefer="settings").tokenizer_loader()()
    except ModelLoadError as error:
        raise TokenmillError(
            f"cannot load a tokenizer; name one with --tokenizer. {printable(str(error))}"
        ) from None


def _rate(args: argparse.Namespace) -> float | Ramp:
    ramp = (args.ramp_up_strategy, args.ramp_up_start_rps, args.ramp_up_end_rps)
    if not any(ramp):
        return float(args.request_rate)
    if not all(ramp):
        raise TokenmillError(
            "a ramp needs --ramp-up-strategy, --ramp-up-start-rps and --ramp-up-end-rps"
        )
    if math.isfinite(args.request_rate):
        raise TokenmillError("--request-rate and --ramp-up-strategy exclude each other")
    return Ramp(*ramp)


def _extra_body(args: argparse.Namespace, target: Target) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _SAMPLING_FIELDS}
    body = {name: value for name, value in given.items() if value is not None}
    if args.ignore_eos or (dataset_name(args) == "random" and not target.pooling):
        body["ignore_eos"] = True
    if args.logprobs is not None:
        body |= target.logprob_fields(args.logprobs)
    return {**body, **(args.extra_body or {})}


def _setup(args: argparse.Namespace, tokenizer_id: str, num_prompts: int) -> dict[str, Any]:
    setup = {
        "backend": args.backend,
        "endpoint_type": args.backend,
        "label": args.label,
        "tokenizer_id": tokenizer_id,
        "dataset_name": dataset_name(args),
        "seed": args.seed,
        "num_prompts": num_prompts,
        "request_rate": "inf" if math.isinf(args.request_rate) else args.request_rate,
        "burstiness": "inf" if math.isinf(args.burstiness) else args.burstiness,
        "max_concurrency": args.max_concurrency,
        "metadata": dict(args.metadata or ()),
    }
    if args.ramp_up_strategy:
        setup |= {key: value for key, value in vars(args).items() if key.startswith("ramp_up_")}
    return setup


def _metrics(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= METRIC_TITLES.keys():
        raise argparse.ArgumentTypeError(f"expected any of {','.join(METRIC_TITLES)}, not {text!r}")
    return names


def _percentiles(text: str) -> list[float]:
    return [_percentile(part) for part in text.split(",")]


def _goodput_limit(text: str) -> tuple[str, float]:
    metric, _, limit = text.partition(":")
    if metric not in ("ttft", "tpot", "e2el"):
        raise argparse.ArgumentTypeError(f"expected ttft:MS, tpot:MS or e2el:MS, not {text!r}")
    return metric, values.positive(limit)
