"""The names that engines share only if they give the same bits."""

import hashlib
import json

from tokenmill.config import EngineArgs
from tokenmill.loading.defaults import GenerationDefaults
from tokenmill.models.pooling.head import Head
from tokenmill.runner.runner import NativeRunner
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.version import __version__

_CACHE_CODES = 2  # Raise it when a kernel changes a block's bits within one version.


def fingerprint(
    args: EngineArgs,
    head: Head | None,
    runner: NativeRunner,
    tokenizer: Tokenizer | None,
    defaults: GenerationDefaults,
    tower: str | None = None,
) -> str:
    """Leaves out what changes only speed or memory, and `seed`, which differs between replicas."""
    parts: list[object] = [
        (runner.weight_digest, head and (head.pooler, head.modules)),
        (runner.target, runner.weight_format, runner.vocab_size, runner.max_model_len),
        (args.dtype, args.max_model_len, args.logprobs_mode, args.json_options),
        (defaults.sampling, defaults.eos_token_ids, defaults.rules, args.max_new_tokens),
    ]
    if tokenizer is not None:
        parts += [tokenizer.digest, tokenizer.special_tokens_map, tokenizer.chat_templates]
    if tower is not None:
        parts += [tower, args.quantization, args.mm_processor_kwargs or None]
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()
    return f"tokenmill-{__version__}-{digest[:16]}"


def cache_fingerprint(runner: NativeRunner) -> str:
    """Covers only what a block of the cache depends on, so that other options may change."""
    name = f"{__version__} {_CACHE_CODES} {runner.target} {runner.weight_format}"
    name += f" {runner.weight_digest}"
    return f"{name} {runner.head.digest}" if runner.head and runner.head.has_layer else name
