"""The engine's options as flags. EngineArgs holds their defaults and checks their values."""

import argparse
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from tokenmill.config import (
    CONVERSIONS,
    DTYPES,
    LOGPROBS_MODES,
    QUANTIZATIONS,
    RUNNERS,
    SCHEDULING_POLICIES,
    AsyncEngineArgs,
)
from tokenmill.config.unused import IgnoredArgs, RefusedArgs, Several, Switch
from tokenmill.exceptions import TokenmillError
from tokenmill.utils.flag_parser import SWITCH, json_object, json_or_text

_FIELDS = {field.name: field for field in dataclasses.fields(AsyncEngineArgs)}
_ALIASES = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "speculative_config": "-sc",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
    "nnodes": "-n",
    "node_rank": "-r",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
}
_JSON: dict[str, Any] = {"type": json_object, "metavar": "JSON"}
_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_SHAPES: dict[object, dict[str, Any]] = {
    Switch: SWITCH,
    Several: {"type": json_or_text, "nargs": "+"},
    Any: {"type": json_or_text},
}

AddFlag = Callable[..., None]


def add_engine_flags(
    parser: argparse.ArgumentParser, *, positional_model: bool = True, besides: Collection[str] = ()
) -> None:
    """Adds MODEL and a flag for each field of AsyncEngineArgs.

    `besides` names options that the engine has no use for, and that the command defines itself.
    """
    if positional_model:
        summary = "a Hugging Face name, a folder, a GGUF file, or REPOSITORY:Q4_K_M"
        parser.add_argument("model_tag", nargs="?", metavar="MODEL", help=summary)
    _add_model_flags(_group(parser, "model"))
    _add_capacity_flags(_group(parser, "capacity"))
    _add_generation_flags(_group(parser, "generation"))
    _add_image_flags(_group(parser, "images"))
    add = _group(parser, "flags of vLLM", "Those for GPUs and clusters are accepted and ignored.")
    for field in (*dataclasses.fields(IgnoredArgs), *dataclasses.fields(RefusedArgs)):
        if field.name not in besides:
            add(field.name, argparse.SUPPRESS, **_SHAPES[field.type])
    add("task", argparse.SUPPRESS)
    add("override_pooler_config", argparse.SUPPRESS, **_JSON)
    add("device_memory_utilization", argparse.SUPPRESS, type=float)
    add("disable_log_requests", argparse.SUPPRESS, **SWITCH)


def engine_args_from(args: argparse.Namespace, besides: Collection[str] = ()) -> AsyncEngineArgs:
    """Fields with no flag in `args`, or whose flag was not given, keep their defaults."""
    given = {name: getattr(args, name, None) for name in _FIELDS if name not in besides}
    given["model"] = getattr(args, "model_tag", None) or given["model"]
    if not given["model"]:
        raise TokenmillError("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    # vLLM reads the word None as the default, as in `--quantization None`.
    values = {name: value for name, value in given.items() if value not in (None, "None")}
    return AsyncEngineArgs(**values)


def _group(parser: argparse.ArgumentParser, title: str, description: str | None = None) -> AddFlag:
    group = parser.add_argument_group(title, description)

    def add(name: str, summary: str, **options: Any) -> None:
        default = _FIELDS[name].default
        if default and default is not dataclasses.MISSING and summary != argparse.SUPPRESS:
            summary += f" (default: {'on' if default is True else default})"
        alias = [_ALIASES[name]] if name in _ALIASES else []
        group.add_argument(f"--{name.replace('_', '-')}", *alias, help=summary, **options)

    return add


def _add_model_flags(add: AddFlag) -> None:
    add("model", "a Hugging Face name, a folder, a GGUF file, or REPOSITORY:Q4_K_M")
    add("served_model_name", "names to answer to; the first is reported", nargs="+", metavar="NAME")
    add("revision", "a branch, tag or commit of the model")
    add("tokenizer", "take the tokenizer from another name or folder", metavar="MODEL")
    add("tokenizer_revision", "a branch, tag or commit of the tokenizer", metavar="REVISION")
    add("skip_tokenizer_init", "take and return token ids only", **SWITCH)
    add("chat_template", "a Jinja template, or its path", metavar="TEMPLATE")
    add("download_dir", "where downloads are kept", metavar="FOLDER")
    add("use_tqdm_on_load", "show a bar on a terminal while a large model loads", **SWITCH)
    add("hf_token", "a token for gated models", nargs="?", const=True, metavar="TOKEN")
    add("hf_overrides", "values to replace in config.json", **_JSON)
    add("hf_config_path", "take config.json from another name or folder", metavar="MODEL")
    add("runner", f"whether the model generates or pools: {', '.join(RUNNERS)}")
    add("convert", f"what to make a pooling model of it for: {', '.join(CONVERSIONS)}")
    add("pooler_config", "the pooling type, activation and dimensions", **_JSON)
    add("kv_cache_dir", "keep the prefix cache in this folder between runs", metavar="FOLDER")
    add("kv_cache_dir_bytes", "the most that it may hold", metavar="SIZE")
    add("pack_dir", "keep packed weights in this folder (default: ~/.cache)", metavar="FOLDER")
    add("pack_dir_bytes", "the most that it may hold; 0 keeps none (default: 32G)", metavar="SIZE")
    add("enable_lora", "let requests use LoRA adapters", **SWITCH)
    add("lora_modules", "adapters to serve under their own names", nargs="+", metavar="NAME=PATH")
    add("max_cpu_loras", "adapters that stay loaded between requests", type=int, metavar="N")
    add("dtype", f"the weights' type: {', '.join(DTYPES)}")
    add("quantization", f"quantise at load: {' or '.join(QUANTIZATIONS)}", metavar="FORMAT")


def _add_capacity_flags(add: AddFlag) -> None:
    add("threads", "compute threads (default: the usable physical cores)", **_COUNT)
    add("max_model_len", "the context: 8k is 8000, 8K is 8192, auto is what fits", metavar="N")
    add("max_num_seqs", "sequences that run at once", **_COUNT)
    add("max_num_batched_tokens", "tokens in one step", metavar="N")
    add("max_num_queued_reqs", "requests that may wait beyond those that run", **_COUNT)
    summary = "memory for all open requests (default: a quarter of what the models leave)"
    add("max_open_request_bytes", summary, metavar="SIZE")
    add("kv_cache_memory_bytes", "the size of the KV cache, such as 2G", metavar="SIZE")
    add("num_gpu_blocks_override", "the size of the KV cache in blocks", **_COUNT)
    add("gpu_memory_utilization", "the most of the memory to use", type=float, metavar="SHARE")
    add("enable_prefix_caching", "reuse the KV of earlier prompts", **SWITCH)
    add("scheduling_policy", " or ".join(SCHEDULING_POLICIES), metavar="POLICY")
    add("speculation", "draft tokens from the request's text and the model's head", **SWITCH)
    add("speculative_config", "a draft model or head, and settings for drafts", **_JSON)


def _add_generation_flags(add: AddFlag) -> None:
    add("seed", "the seed for requests that bring none", **_COUNT)
    add("generation_config", "sampling defaults: auto, vllm for none, or a folder", metavar="FROM")
    add("override_generation_config", "values to replace in those defaults", **_JSON)
    add("max_request_bytes", "memory for one request's tokens and logprobs", metavar="SIZE")
    add("max_logprobs", "the most logprobs for one token; -1 is no limit", **_COUNT)
    add("logprobs_mode", ", ".join(LOGPROBS_MODES), metavar="MODE")
    add("structured_outputs_config", "defaults for structured output", **_JSON)
    add("stream_interval", "tokens to gather in each streamed output", **_COUNT)
    add("enable_log_requests", "log each request's id and size", **SWITCH)
    add("disable_log_stats", "keep no timings for requests", **SWITCH)


def _add_image_flags(add: AddFlag) -> None:
    add("mm_processor_kwargs", "how pictures are resized and cut, which sets their tokens", **_JSON)
    add("limit_mm_per_prompt", 'the most in a prompt (default: {"image": 999})', **_JSON)
    add("language_model_only", "refuse images", **SWITCH)
    add("mmproj", "a GGUF model's tower (default: the one that lies with it)", metavar="FILE")
    add("no_mmproj", "leave a GGUF model's tower out, and refuse images", action="store_true")
    add("allowed_local_media_path", "let file: URLs read from this folder", metavar="FOLDER")
    add("allowed_media_domains", "fetch from these hosts only", nargs="+", metavar="HOST")
    add("media_allow_private_urls", "also fetch from private and local addresses", **SWITCH)
    add("mm_processor_cache_gb", "GiB for the latest resized pictures", type=float, metavar="GIB")
    add("media_io_kwargs", argparse.SUPPRESS, **_JSON)
