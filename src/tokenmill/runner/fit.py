"""Whether a program fits in memory and, if it does not, in which form it would."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tokenmill import _native
from tokenmill.engine.step import GroupShape, pool_width
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.ops import Attention, CacheKv, Program, Recurrent
from tokenmill.runner import runtime
from tokenmill.runner.formats import WeightPlan, is_imported
from tokenmill.runner.options import RunnerOptions
from tokenmill.runner.sharing import MemoryNeed
from tokenmill.runner.sizing import WORKING_BYTES, CacheSize, context_blocks, size_cache, size_text

# Where the context may shrink, advice must still leave this much of it.
_USEFUL_CONTEXT = 2048
# Packed bytes for each byte of a file, at most: MXFP4 in GGUF, and FP8 run as float32.
_GGUF_GROWTH = 1.07
_SAFETENSORS_GROWTH = 4
_PLENTY = runtime.MemoryBudget(available=2**60, promised=0)


class Fit(NamedTuple):
    weights: WeightPlan
    block_bytes: int
    groups: tuple[GroupShape, ...]
    cache: CacheSize


def fit(
    program: Program, options: RunnerOptions, gguf_sizes: Mapping[str, int] | None = None
) -> Fit:
    """Reads no weight. `gguf_sizes` has the model's other files by tag, for the advice."""
    budget = runtime.memory_budget()
    block_bytes, groups = _cache_layout(program)

    def plan_for(dtype: str, quantization: str | None) -> WeightPlan:
        return _plan(program, dtype, quantization)

    def is_too_much(weight_bytes: int) -> bool:
        least = min(options.max_model_len, _USEFUL_CONTEXT)
        strict = replace(options, max_model_len=least, shrink_context=False)
        try:
            wanted = strict if options.shrink_context else options
            size_cache(wanted, weight_bytes, block_bytes, groups, budget)
        except ModelLoadError:
            return True
        return False

    plan = plan_for(options.dtype, options.quantization)
    try:
        cache = size_cache(options, plan.num_bytes, block_bytes, groups, budget)
    except ModelLoadError as error:
        room = bisect_left(range(plan.num_bytes), True, key=is_too_much) - 1
        if room < 0:  # The weights are not to blame.
            raise
        advice = _advice(room, None if is_imported(program) else plan_for, gguf_sizes or {})
        raise ModelLoadError(f"{error} {advice}") from None
    return Fit(plan, block_bytes, groups, cache)


def memory_need(program: Program, options: RunnerOptions) -> MemoryNeed:
    """What the program would take on a machine with memory to spare."""
    weights = _plan(program, options.dtype, options.quantization).num_bytes
    block_bytes, groups = _cache_layout(program)
    wanted = size_cache(options, weights, block_bytes, groups, _PLENTY).num_blocks * block_bytes
    if options.kv_cache_memory_bytes or options.num_blocks:
        return MemoryNeed(weights, wanted, wanted, wanted)
    shortest = _USEFUL_CONTEXT if options.shrink_context else options.max_model_len
    least, context = (
        context_blocks(groups, length, options.max_rows) * pool_width(groups) * block_bytes
        for length in (min(shortest, options.max_model_len), options.max_model_len)
    )
    return MemoryNeed(weights, least, context, wanted)


def safetensors_that_fit() -> int:
    """Files of up to this many bytes fit however they are run."""
    return (runtime.memory_budget().available - WORKING_BYTES) // _SAFETENSORS_GROWTH


def _plan(program: Program, dtype: str, quantization: str | None) -> WeightPlan:
    target = runtime.choose_target()
    preferences = _native.prefers_int16(target), _native.prefers_narrow(target)
    return WeightPlan(program, dtype, quantization, *preferences)


def _advice(
    room: int,
    plan_for: Callable[[str, str | None], WeightPlan] | None,
    gguf_sizes: Mapping[str, int],
) -> str:
    """`room` is the most that weights may take. `plan_for` is None for quantised weights."""
    forms = {}
    if plan_for:
        forms["dtype half"] = plan_for("half", None).num_bytes
        for name in "int8", "int4":
            forms[f"quantization {name}"] = plan_for("auto", name).num_bytes
    forms |= {f"the {tag} file": int(size * _GGUF_GROWTH) for tag, size in gguf_sizes.items()}

    fitting = sorted((name for name in forms if forms[name] <= room), key=lambda n: -forms[n])
    if fitting:
        named = [f"{name} ({size_text(forms[name] + WORKING_BYTES)})" for name in fitting[:3]]
        return f"It would fit with {' or '.join(named)}."
    limit = f"a GGUF file of up to {size_text(int(room / _GGUF_GROWTH))} would fit."
    if not forms:
        return limit[0].upper() + limit[1:]
    smallest = min(forms, key=lambda name: forms[name])
    return f"Even {smallest} is too large; {limit}"


def _cache_layout(program: Program) -> tuple[int, tuple[GroupShape, ...]]:
    """The bytes of a block, and the groups, as the native cache will have them."""
    readers = [op for op in program.ops if isinstance(op, Attention)]
    layers = []
    for number, layer in enumerate(op for op in program.ops if isinstance(op, CacheKv)):
        windows = [reader.window for reader in readers if reader.layer == number]
        widest = max(windows, key=lambda each: math.inf if each is None else each, default=None)
        layers.append((layer.k.width // layer.head_size, layer.head_size, widest))
    declared = [op.state for op in program.ops if isinstance(op, Recurrent)]
    states = [(state.num_pieces, state.piece_size) for state in declared]
    block_bytes, groups = _native.cache_layout(layers, states)
    return block_bytes, tuple(map(GroupShape._make, groups))
