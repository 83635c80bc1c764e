"""What a model that hears needs in memory beside its decoder's weights."""

from dataclasses import replace

import numpy as np

from tokenmill.engine.config import EngineConfig
from tokenmill.loading.fit import RunnerOptions
from tokenmill.models.mel import SAMPLE_RATE
from tokenmill.models.model import Model, refusing
from tokenmill.models.module import Module
from tokenmill.models.speech import WINDOW_SECONDS
from tokenmill.models.tower_builder import OUTPUT, TowerBuilder
from tokenmill.runner.runtime import plan_weights
from tokenmill.runner.tower import sheet_bytes

# A window seldom fills a quarter of its context, and no other window reads its cached blocks.
_MOST_CONTEXTS = 16


def with_room_for_sound(
    model: Model, options: RunnerOptions, config: EngineConfig
) -> tuple[RunnerOptions, int]:
    """Sizes the KV cache for the windows that can be open. Also returns the tower's bytes."""
    assert model.speech is not None
    builder, checkpoint = TowerBuilder(), model.open_checkpoint()
    with refusing(checkpoint.model_name, checkpoint.config_name):
        model.speech.record_tower(builder, Module(checkpoint))
    tower = builder.finish_tower()
    weights = plan_weights(tower.program, options.dtype, options.tower_quantization).num_bytes
    silence = model.speech.features(np.zeros(WINDOW_SECONDS * SAMPLE_RATE, np.float32))
    window_bytes = sheet_bytes(tower.sheets[OUTPUT], len(silence.rows))
    num_open = min(config.held_sound_bytes // window_bytes + 1, options.max_num_seqs)
    later_bytes = weights + num_open * window_bytes + config.encoding_cache_bytes
    contexts = min(num_open, _MOST_CONTEXTS)
    return replace(options, max_num_seqs=contexts, later_bytes=later_bytes), weights
