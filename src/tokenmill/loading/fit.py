"""How large a program's KV cache may be or, if it does not fit, in which form it would."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenmill.engine.step import GroupShape, pool_width
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading import budget
from tokenmill.loading.budget import WORKING_BYTES, MemoryBudget, MemoryNeed, size_text
from tokenmill.models.ops import Program
from tokenmill.runner.formats import WeightPlan, can_quantize, is_imported
from tokenmill.runner.packs.folder import PackFolder
from tokenmill.runner.packs.pack import pack_name
from tokenmill.runner.runtime import BLOCK_SIZE, cache_layout, plan_weights
from tokenmill.runner.screen import Screen, screen_for

# Finished prompts stay cached until the pool is full, so in time a server touches all of it.
DEFAULT_CACHE_BYTES = 4 << 30
_USEFUL_STATES = 12  # For one sequence: its own, its snapshots, and those of its drafts.
# Where the context may shrink, advice must still leave this much of it.
_USEFUL_CONTEXT = 2048
# Packed bytes for each byte of a file, at most: MXFP4 in GGUF, and FP8 run as float32.
_GGUF_GROWTH = 1.07
# The most for files of these types, which are unpacked into wider codes.
_WIDER_GROWTH = {"IQ1": 1.9, "TQ1": 1.9, "IQ2": 1.55, "IQ3": 1.37, "NVFP4": 1.12}
_SAFETENSORS_GROWTH = 4
_PLENTY = MemoryBudget(available=2**60, promised=0)


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    max_model_len: int
    shrink_context: bool = False  # Lower max_model_len to what fits, instead of failing.
    max_rows: int = 2048
    max_num_seqs: int = 128
    threads: int | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_memory_bytes: int | None = None
    num_blocks: int | None = None  # Wins over kv_cache_memory_bytes.
    memory_share: float = 0.92  # A ceiling on weights plus cache, as a share of available memory.
    later_bytes: int = 0  # What a tower may take in time. Only the context comes before it.
    may_screen: bool = True  # False where the output matrix's screen has no room, or no use.

    @property
    def tower_quantization(self) -> str | None:
        """A tower's time goes to arithmetic, so int4 would gain it no speed."""
        return self.quantization and "int8"


class CacheSize(NamedTuple):
    num_blocks: int
    max_model_len: int


def fit(
    program: Program,
    options: RunnerOptions,
    gguf_sizes: Mapping[str, int] | None = None,
    packs: PackFolder | None = None,
) -> tuple[WeightPlan, CacheSize]:
    """Reads no weight. `gguf_sizes` has the model's other files by tag, for the advice."""
    block_bytes, groups = cache_layout(program)
    plan = plan_weights(program, options.dtype, options.quantization)
    memory = budget.memory_budget(pack_name(packs, plan))

    def is_too_much(weight_bytes: int) -> bool:
        least = min(options.max_model_len, _USEFUL_CONTEXT)
        strict = replace(options, max_model_len=least, shrink_context=False)
        try:
            wanted = strict if options.shrink_context else options
            size_cache(wanted, weight_bytes, block_bytes, groups, memory)
        except ModelLoadError:
            return True
        return False

    try:
        return plan, size_cache(options, plan.num_bytes, block_bytes, groups, memory)
    except ModelLoadError as error:
        room = bisect_left(range(plan.num_bytes), True, key=is_too_much) - 1
        if room < 0:  # The weights are not to blame.
            raise
        raise ModelLoadError(f"{error} {_advice(program, room, gguf_sizes or {})}") from None


def memory_need(program: Program, options: RunnerOptions) -> MemoryNeed:
    """What the program would take on a machine with memory to spare."""
    weights = plan_weights(program, options.dtype, options.quantization).num_bytes
    block_bytes, groups = cache_layout(program)
    wanted = size_cache(options, weights, block_bytes, groups, _PLENTY).num_blocks * block_bytes
    if options.kv_cache_memory_bytes or options.num_blocks:
        return MemoryNeed(weights, wanted, wanted, wanted)
    shortest = _USEFUL_CONTEXT if options.shrink_context else options.max_model_len
    least, context = (
        _context_blocks(groups, length, options.max_rows) * pool_width(groups) * block_bytes
        for length in (min(shortest, options.max_model_len), options.max_model_len)
    )
    return MemoryNeed(weights, least, context, wanted)


def screen_bytes(program: Program, options: RunnerOptions) -> int:
    """What the output matrix's screen would take, if there were memory to spare."""
    screen = screen_for(plan_weights(program, options.dtype, options.quantization))
    return screen.num_bytes if screen and options.may_screen else 0


def fit_screen(
    plan: WeightPlan,
    cache: CacheSize,
    options: RunnerOptions,
    packs: PackFolder | None = None,
    draft_bytes: int = 0,
) -> Screen | None:
    """A screen only saves time, so it takes what is left over. Ask before the weights are read."""
    if not options.may_screen or (screen := screen_for(plan)) is None:
        return None
    memory = budget.memory_budget(pack_name(packs, plan))
    cache_bytes = cache.num_blocks * cache_layout(plan.program)[0]
    taken = WORKING_BYTES + plan.num_bytes + cache_bytes + draft_bytes
    left = memory.available * options.memory_share - memory.promised - options.later_bytes - taken
    return screen if screen.num_bytes <= left else None


def safetensors_that_fit() -> int:
    """Files of up to this many bytes fit however they are run."""
    return (budget.memory_budget().available - WORKING_BYTES) // _SAFETENSORS_GROWTH


def most_packed_bytes(tag: str, file_bytes: int) -> int:
    """For a GGUF file whose header has not been read."""
    growth = next((each for kind, each in _WIDER_GROWTH.items() if kind in tag), _GGUF_GROWTH)
    return int(file_bytes * growth)


def size_cache(
    options: RunnerOptions,
    weight_bytes: int,
    block_bytes: int,
    groups: Sequence[GroupShape],
    memory: MemoryBudget,
) -> CacheSize:
    """Counts blocks as users do, with every KV layer in each. The result counts the pool's."""
    width = pool_width(groups)
    block_bytes *= width

    def blocks_for(length: int) -> int:
        return _context_blocks(groups, length, options.max_rows)

    available = memory.available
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
        wanted = min(wanted, ceiling - (memory.promised + options.later_bytes) // block_bytes)
        num_blocks = min(max(wanted, needed), ceiling)
        is_given = False
    elif num_blocks * block_bytes > room:
        raise ModelLoadError(
            f"A KV cache of {size_text(num_blocks * block_bytes)} does not fit: only "
            f"{size_text(room)} of memory is left beside the weights. Lower kv_cache_memory_bytes."
        )
    else:
        is_given = True

    capacity = bisect_right(range(1, options.max_model_len + 1), num_blocks, key=blocks_for)
    if num_blocks < needed and not (options.shrink_context and capacity):
        remedy = "free some memory or raise gpu_memory_utilization"
        cause = (
            f"The model needs {size_text(weight_bytes + WORKING_BYTES)} of memory, and may use "
            f"{size_text(int(available * options.memory_share))} of the {size_text(available)} "
            "that is available. "
        )
        if is_given:
            cause, remedy = "", "raise kv_cache_memory_bytes"
        elif not capacity:  # No context is short enough.
            raise ModelLoadError(f"{cause}To make room, {remedy}.")
        raise ModelLoadError(
            f"{cause}A context of {options.max_model_len} tokens needs "
            f"{size_text(needed * block_bytes)} of KV cache, but the cache has "
            f"{size_text(num_blocks * block_bytes)}, which holds {capacity} tokens. "
            + (f"Lower max_model_len, or {remedy}." if capacity else f"{remedy.capitalize()}.")
        )
    return CacheSize(num_blocks * width, capacity)


def _context_blocks(groups: Sequence[GroupShape], length: int, max_rows: int) -> int:
    """What one sequence of this length needs, in blocks as users count them."""
    counts = (group.most_blocks(length, BLOCK_SIZE, max_rows) for group in groups)
    return -(-sum(counts) // pool_width(groups))


def _advice(program: Program, room: int, gguf_sizes: Mapping[str, int]) -> str:
    """`room` is the most that weights may take."""
    forms = {}
    if not is_imported(program):
        forms["dtype half"] = plan_weights(program, "half", None).num_bytes
    if can_quantize(program):
        for name in "int8", "int4":
            forms[f"quantization {name}"] = plan_weights(program, "auto", name).num_bytes
    for tag, size in gguf_sizes.items():
        forms[f"the {tag} file"] = most_packed_bytes(tag, size)

    fitting = sorted((name for name in forms if forms[name] <= room), key=lambda n: -forms[n])
    if fitting:
        named = [f"{name} ({size_text(forms[name] + WORKING_BYTES)})" for name in fitting[:3]]
        return f"It would fit with {' or '.join(named)}."
    limit = f"a GGUF file of up to {size_text(int(room / _GGUF_GROWTH))} would fit."
    if not forms:
        return limit[0].upper() + limit[1:]
    smallest = min(forms, key=lambda name: forms[name])
    return f"Even {smallest} is too large; {limit}"
