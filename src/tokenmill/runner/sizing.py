"""How large the KV cache may be, decided before any weight is read."""

from typing import NamedTuple

from tokenmill._native import BLOCK_SIZE
from tokenmill.exceptions import ModelLoadError
from tokenmill.runner.options import RunnerOptions
from tokenmill.runner.runtime import MemoryBudget

# Finished prompts stay cached until the pool is full, so in time a server touches all of it.
DEFAULT_CACHE_BYTES = 4 << 30
# The interpreter, the tokenizer and the buffers of a pass.
WORKING_BYTES = 256 << 20


class CacheSize(NamedTuple):
    num_blocks: int
    max_model_len: int


def size_cache(
    options: RunnerOptions,
    weight_bytes: int,
    block_bytes: int,
    budget: MemoryBudget,
    is_imported: bool = False,
) -> CacheSize:
    available = budget.available
    room = available - WORKING_BYTES - weight_bytes
    if room < block_bytes:
        fewer_bits = {None: "quantization int8 or int4, or ", "int8": "quantization int4, or "}
        advice = (
            "a file of fewer bits, or " if is_imported else fewer_bits.get(options.quantization)
        )
        raise ModelLoadError(
            f"The model needs {_size(weight_bytes + WORKING_BYTES)} of memory, but only "
            f"{_size(available)} is available. Try {advice or ''}a smaller model."
        )

    context_blocks = -(-options.max_model_len // BLOCK_SIZE)
    num_blocks = options.num_blocks
    if num_blocks is None and options.kv_cache_memory_bytes is not None:
        num_blocks = options.kv_cache_memory_bytes // block_bytes
    if num_blocks is None:
        wanted = min(DEFAULT_CACHE_BYTES // block_bytes, options.max_num_seqs * context_blocks)
        ceiling = max(0, room - int(available * (1 - options.memory_share))) // block_bytes
        # Other models' caches come first, but never at the price of this model's context.
        wanted = min(wanted, ceiling - budget.promised // block_bytes)
        num_blocks = min(max(wanted, context_blocks), ceiling)
        remedy = "free some memory or raise gpu_memory_utilization"
    elif num_blocks * block_bytes > room:
        raise ModelLoadError(
            f"A KV cache of {_size(num_blocks * block_bytes)} does not fit: only {_size(room)} of "
            "memory is left beside the weights. Lower kv_cache_memory_bytes."
        )
    else:
        remedy = "raise kv_cache_memory_bytes"

    capacity = num_blocks * BLOCK_SIZE
    if num_blocks < context_blocks and not (options.shrink_context and num_blocks):
        raise ModelLoadError(
            f"A context of {options.max_model_len} tokens needs "
            f"{_size(context_blocks * block_bytes)} of KV cache, but the cache has "
            f"{_size(num_blocks * block_bytes)}, which holds {capacity} tokens. "
            f"Lower max_model_len, or {remedy}."
        )
    return CacheSize(num_blocks, min(options.max_model_len, capacity))


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
