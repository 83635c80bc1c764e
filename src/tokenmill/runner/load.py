"""From a program to a runner."""

from collections.abc import Callable

from tokenmill import _native
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.ops import Program
from tokenmill.runner import host, runtime
from tokenmill.runner.adapters import sites_of
from tokenmill.runner.build import Progress, op_records, pack_weights
from tokenmill.runner.fit import fit
from tokenmill.runner.options import RunnerOptions
from tokenmill.runner.runner import NativeRunner

__all__ = ["RunnerOptions", "load_runner"]

_CORES_THAT_FILL_THE_BUS = 8
_MOST_GROWTH = 4  # A machine with more cores has more channels too.


def load_runner(
    program: Program,
    vocab_size: int | Callable[[], int],
    options: RunnerOptions,
    on_progress: Progress | None = None,
) -> NativeRunner:
    """A callable `vocab_size` is asked after packing, so the tokenizer can load meanwhile."""
    target = runtime.choose_target()
    cores = host.usable_cores()
    threads = options.threads or cores
    try:
        plan, block_bytes, groups, cache = fit(program, options)
        _native.interleave_memory(host.memory_nodes())
        model = _native.Model(target, threads, cores)
        ops = op_records(plan)
        weight_digest = pack_weights(model, plan, ops, on_progress)
        if callable(vocab_size):
            vocab_size = vocab_size()
        model.start(ops, program.buffer_widths, vocab_size, cache.num_blocks)
    except ModelLoadError:
        raise
    except MemoryError:
        raise ModelLoadError(
            "The system refused the memory for the model's weights and cache. Under a limit such "
            "as ulimit's, set kv_cache_memory_bytes."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise ModelLoadError(f"Cannot load the model: {error}.") from error
    runner = NativeRunner(
        _model=model,
        vocab_size=vocab_size,
        num_blocks=cache.num_blocks,
        cache_groups=groups,
        max_rows=options.max_rows,
        free_rows=_free_rows(target, threads),
        max_model_len=cache.max_model_len,
        threads=threads,
        target=target,
        weight_format=plan.format_name,
        weight_bytes=plan.num_bytes,
        step_bytes=plan.step_bytes,
        weight_digest=weight_digest,
        block_bytes=block_bytes,
        adapter_sites=sites_of(plan),
    )
    runtime.add_runner(runner)
    return runner


def _free_rows(target: str, threads: int) -> int:
    """Past a few cores, arithmetic grows with their number and the memory's bandwidth does not."""
    growth = min(max(threads / _CORES_THAT_FILL_THE_BUS, 1), _MOST_GROWTH)
    return int(_native.free_rows(target) * growth)
