"""From a program to a runner."""

import os
from collections.abc import Callable

from tokenmill import _native
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.ops import Attention, Program
from tokenmill.runner import host
from tokenmill.runner.build import build_model
from tokenmill.runner.formats import WeightPlan
from tokenmill.runner.options import RunnerOptions
from tokenmill.runner.runner import NativeRunner
from tokenmill.runner.sizing import size_cache

__all__ = ["RunnerOptions", "load_runner"]

# Rows that two cores compute while they read 16-bit weights once. Fewer bits shorten both sides.
_FREE_ROWS = {"avx512": 10, "avx2": 5, "neon": 4, "portable": 1}


def load_runner(
    program: Program, vocab_size: int | Callable[[], int], options: RunnerOptions
) -> NativeRunner:
    """A callable `vocab_size` is asked after packing, so the tokenizer can load meanwhile."""
    target = choose_target()
    threads = options.threads or host.usable_cores()
    layers = [op for op in program.ops if isinstance(op, Attention)]
    head_size = layers[0].head_size
    block_bytes = _native.block_bytes(len(layers), layers[0].k.width // head_size, head_size)
    try:
        plan = WeightPlan(program, options.dtype, options.quantization, target)
        cache = size_cache(options, plan.num_bytes, block_bytes, host.available_memory())
        model = build_model(program, plan, target, threads)
        if callable(vocab_size):
            vocab_size = vocab_size()
        model.start(vocab_size, cache.num_blocks)
    except ModelLoadError:
        raise
    except MemoryError:
        raise ModelLoadError(
            "The system refused the memory for the model's weights and cache."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise ModelLoadError(f"Cannot load the model: {error}.") from error
    return NativeRunner(
        _model=model,
        vocab_size=vocab_size,
        num_blocks=cache.num_blocks,
        max_rows=options.max_rows,
        free_rows=_FREE_ROWS[target],
        max_model_len=cache.max_model_len,
        threads=threads,
        target=target,
        weight_format=plan.format_name,
        weight_bytes=plan.num_bytes,
        block_bytes=block_bytes,
    )


def choose_target() -> str:
    supported = _native.targets()
    target = os.environ.get("TOKENMILL_KERNELS") or supported[0]
    if target not in supported:
        raise ModelLoadError(
            f"TOKENMILL_KERNELS is {target!r}, but this CPU runs only {', '.join(supported)}."
        )
    return target
