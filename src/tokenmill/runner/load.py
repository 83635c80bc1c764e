"""From a program to a runner."""

import math
from collections.abc import Callable

from tokenmill import _native
from tokenmill.engine.step import GroupShape
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.ops import Attention, CacheKv, Program
from tokenmill.runner import host, runtime
from tokenmill.runner.build import Progress, op_records, pack_weights
from tokenmill.runner.formats import WeightPlan
from tokenmill.runner.options import RunnerOptions
from tokenmill.runner.runner import NativeRunner
from tokenmill.runner.sizing import size_cache

__all__ = ["RunnerOptions", "load_runner"]


def load_runner(
    program: Program,
    vocab_size: int | Callable[[], int],
    options: RunnerOptions,
    on_progress: Progress | None = None,
) -> NativeRunner:
    """A callable `vocab_size` is asked after packing, so the tokenizer can load meanwhile."""
    target = runtime.choose_target()
    threads = options.threads or host.usable_cores()
    try:
        block_bytes, groups = _cache_layout(program)
        plan = WeightPlan(
            program, options.dtype, options.quantization, _native.prefers_int16(target)
        )
        budget = runtime.memory_budget()
        cache = size_cache(options, plan.num_bytes, block_bytes, groups, budget, plan.is_imported)
        model = _native.Model(target, threads)
        weight_digest = pack_weights(model, plan, on_progress)
        ops = op_records(plan)
        if callable(vocab_size):
            vocab_size = vocab_size()
        model.start(ops, program.buffer_widths, vocab_size, cache.num_blocks)
    except ModelLoadError:
        raise
    except MemoryError:
        raise ModelLoadError(
            "The system refused the memory for the model's weights and cache."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise ModelLoadError(f"Cannot load the model: {error}.") from error
    runner = NativeRunner(
        _model=model,
        vocab_size=vocab_size,
        num_blocks=cache.num_blocks,
        cache_groups=groups,
        max_rows=options.max_rows,
        free_rows=_native.free_rows(target),
        max_model_len=cache.max_model_len,
        threads=threads,
        target=target,
        weight_format=plan.format_name,
        weight_bytes=plan.num_bytes,
        weight_digest=weight_digest,
        block_bytes=block_bytes,
    )
    runtime.add_runner(runner)
    return runner


def _cache_layout(program: Program) -> tuple[int, tuple[GroupShape, ...]]:
    """The bytes of a block, and the groups, as the native cache will have them."""
    readers = [op for op in program.ops if isinstance(op, Attention)]
    layers = []
    for number, layer in enumerate(op for op in program.ops if isinstance(op, CacheKv)):
        windows = [reader.window for reader in readers if reader.layer == number]
        widest = max(windows, key=lambda each: math.inf if each is None else each, default=None)
        layers.append((layer.k.width // layer.head_size, layer.head_size, widest))
    declared = filter(None, (getattr(op, "state", None) for op in program.ops))
    states = [(state.num_pieces, state.piece_size) for state in declared]
    block_bytes, groups = _native.cache_layout(layers, states)
    return block_bytes, tuple(map(GroupShape._make, groups))
