"""How large the KV cache may be, decided before any weight is read."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill._native import BLOCK_SIZE
from tokenmill.engine.step import GroupShape, pool_width
from tokenmill.exceptions import ModelLoadError
from tokenmill.runner.options import RunnerOptions
from tokenmill.runner.runtime import MemoryBudget

# Finished prompts stay cached until the pool is full, so in time a server touches all of it.
DEFAULT_CACHE_BYTES = 4 << 30
# The interpreter, the tokenizer and the buffers of a pass.
WORKING_BYTES = 256 << 20
_USEFUL_STATES = 12  # For one sequence: its own, its snapshots, and those of its drafts.


class CacheSize(NamedTuple):
    num_blocks: int
    max_model_len: int


def size_cache(
    options: RunnerOptions,
    weight_bytes: int,
    block_bytes: int,
    groups: Sequence[GroupShape],
    budget: MemoryBudget,
) -> CacheSize:
    """Counts blocks as users do, with every KV layer in each. The result counts the pool's."""
    width = pool_width(groups)
    block_bytes *= width

    def blocks_for(length: int) -> int:
        return context_blocks(groups, length, options.max_rows)

    available = budget.available
    room = available - WORKING_BYTES - weight_bytes
    if room < block_bytes:
        raise ModelLoadError(
            f"The model needs {size_text(weight_bytes + WORKING_BYTES)} of memory, but only "
            f"{size_text(available)} is available."
        )

    if not groups:
        return CacheSize(0, options.max_model_len)

    needed = blocks_for(options.max_model_len)
    num_blocks = options.num_blocks
    if num_blocks is None and options.kv_cache_memory_bytes is not None:
        num_blocks = options.kv_cache_memory_bytes // block_bytes
    if num_blocks is None:
        # Beyond what it needs, a sequence can use what its windows shed, and snapshots.
        useful = -(-options.max_model_len // BLOCK_SIZE)
        useful += _USEFUL_STATES * groups[-1].state_blocks // width
        wanted = min(DEFAULT_CACHE_BYTES // block_bytes, options.max_num_seqs * useful)
        ceiling = max(0, room - int(available * (1 - options.memory_share))) // block_bytes
        # Other models' caches come first, but never at the price of this model's context.
        wanted = min(wanted, ceiling - budget.promised // block_bytes)
        num_blocks = min(max(wanted, needed), ceiling)
        remedy = "free some memory or raise gpu_memory_utilization"
    elif num_blocks * block_bytes > room:
        raise ModelLoadError(
            f"A KV cache of {size_text(num_blocks * block_bytes)} does not fit: only "
            f"{size_text(room)} of memory is left beside the weights. Lower kv_cache_memory_bytes."
        )
    else:
        remedy = "raise kv_cache_memory_bytes"

    capacity = bisect_right(range(1, options.max_model_len + 1), num_blocks, key=blocks_for)
    if num_blocks < needed and not (options.shrink_context and capacity):
        raise ModelLoadError(
            f"A context of {options.max_model_len} tokens needs "
            f"{size_text(needed * block_bytes)} of KV cache, but the cache has "
            f"{size_text(num_blocks * block_bytes)}, which holds {capacity} tokens. "
            f"Lower max_model_len, or {remedy}."
        )
    return CacheSize(num_blocks * width, capacity)


def context_blocks(groups: Sequence[GroupShape], length: int, max_rows: int) -> int:
    """What one sequence of this length needs, in blocks as users count them."""
    counts = (group.most_blocks(length, BLOCK_SIZE, max_rows) for group in groups)
    return -(-sum(counts) // pool_width(groups))


def size_text(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
