"""What the kernels would make of a program on this CPU. Nothing here reads a weight."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill import _native
from tokenmill.engine.step import GroupShape
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.ops import Attention, CacheKv, CacheLatent, Program, Recurrent
from tokenmill.runner.formats import WeightPlan

BLOCK_SIZE = _native.BLOCK_SIZE


@contextmanager
def native_errors() -> Iterator[None]:
    """Turns what the native code raises during a load into ModelLoadError."""
    try:
        yield
    except ModelLoadError:
        raise
    except MemoryError:
        raise ModelLoadError(
            "The system refused the memory for the model's weights and cache. Under a limit such "
            "as ulimit's, set kv_cache_memory_bytes."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise ModelLoadError(f"Cannot load the model: {error}.") from error


def choose_target() -> str:
    supported = _native.targets()
    target = os.environ.get("TOKENMILL_KERNELS") or supported[0]
    if target not in supported:
        raise ModelLoadError(
            f"TOKENMILL_KERNELS is {target!r}, but this CPU runs only {', '.join(supported)}."
        )
    return target


@native_errors()
def plan_weights(program: Program, dtype: str, quantization: str | None) -> WeightPlan:
    target = choose_target()
    preferences = _native.prefers_int16(target), _native.prefers_narrow(target)
    return WeightPlan(program, dtype, quantization, *preferences)


@native_errors()
def cache_layout(program: Program) -> tuple[int, tuple[GroupShape, ...]]:
    """The bytes of a block, and the groups, as the native cache will have them."""
    ops, head = program.ops, program.draft_head
    if head and head.cover:
        ops += head.cover.ops
    readers = [op for op in ops if isinstance(op, Attention)]
    writers = [op for op in ops if isinstance(op, CacheKv | CacheLatent)]
    layers = []
    for number, layer in enumerate(writers):
        windows = [reader.window for reader in readers if reader.layer == number]
        widest = max(windows, key=lambda each: math.inf if each is None else each, default=None)
        if isinstance(layer, CacheLatent):  # Its two parts lie in place of keys and values.
            layers.append((1, (layer.latent.width + layer.rotated.width) // 2, widest))
        else:
            layers.append((layer.k.width // layer.head_size, layer.head_size, widest))
    declared = [op.state for op in ops if isinstance(op, Recurrent)]
    states = [(state.num_pieces, state.piece_size) for state in declared]
    block_bytes, groups = _native.cache_layout(layers, states)
    uncut_rows = max((reader.both_ways for reader in readers), default=0)
    return block_bytes, tuple(GroupShape(*group, uncut_rows) for group in groups)
