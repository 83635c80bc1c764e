"""Loads a tower beside the language model whose engine will run it."""

from collections.abc import Callable

from tokenmill.checkpoint.protocol import Checkpoint
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading.budget import WORKING_BYTES, memory_budget, size_text
from tokenmill.loading.fit import RunnerOptions
from tokenmill.models.model import refusing
from tokenmill.models.module import Module
from tokenmill.models.tower_builder import TowerBuilder
from tokenmill.runner.build import WeightStore
from tokenmill.runner.formats import is_imported
from tokenmill.runner.packs.folder import PackFolder
from tokenmill.runner.packs.pack import pack_name
from tokenmill.runner.runner import NativeRunner
from tokenmill.runner.runtime import plan_weights
from tokenmill.runner.tower import Tower


def load_tower(
    record: Callable[[TowerBuilder, Module], None],
    checkpoint: Checkpoint,
    options: RunnerOptions,
    beside: NativeRunner,
    packs: PackFolder | None = None,
) -> Tower:
    builder = TowerBuilder()
    with refusing(checkpoint.model_name, checkpoint.config_name):
        record(builder, Module(checkpoint))
    tower = builder.finish_tower()
    # A tower's time goes to arithmetic, so float32 would halve its speed.
    dtype = "half" if options.dtype == "auto" else options.dtype
    quantization = None if is_imported(tower.program) else options.tower_quantization
    weights = plan_weights(tower.program, dtype, quantization)
    needed = weights.num_bytes + WORKING_BYTES
    available = memory_budget(pack_name(packs, weights)).available
    if needed > available:
        raise ModelLoadError(
            f"The tower of {checkpoint.model_name} needs {size_text(needed)} of memory, but only "
            f"{size_text(available)} is available."
        )
    assert len(weights.program.ops) == len(tower.program.ops)
    packed = WeightStore(weights, options.threads, packs=packs)
    return Tower(tower, packed.start(1, 0, 0, 0), beside.neighbors)
