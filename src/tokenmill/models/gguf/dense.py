"""The settings of architectures that have attention and an MLP in every layer."""

import math

from tokenmill.models.decoder import FULL, SLIDING
from tokenmill.models.definition import Config, Count, Epsilon, Length, Positive, Width
from tokenmill.models.gguf.settings import DEFAULT_THETA, Settings, decoder_config
from tokenmill.models.rope import Theta

# Mistral 7B v0.1 and its fine-tunes have a window, which the converter does not write. The later
# versions, which have none, and Llama 3 8B have this shape with a larger theta.
_MISTRAL_V01 = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rope_theta": 10000,
}
_MISTRAL_V01_WINDOW = 4096


def llama(settings: Settings) -> Config:
    config = decoder_config(settings)
    is_stretched = config["rope_scaling"]["rope_type"] != "default"
    has_experts = "blk.0.ffn_gate_inp.weight" in settings.tensors
    if _MISTRAL_V01.items() <= config.items() and not (is_stretched or has_experts):
        settings.set_default("attention.sliding_window", _MISTRAL_V01_WINDOW)
    if window := settings.take_unless_off("attention.sliding_window", Length):
        return config | {"model_type": "mistral", "sliding_window": window}
    return config


def phi3(settings: Settings) -> Config:
    return decoder_config(settings) | {
        "sliding_window": settings.take_unless_off("attention.sliding_window", Length),
        "original_max_position_embeddings": None,  # The default would outrank the file's.
    }


def granite(settings: Settings) -> Config:
    config = decoder_config(settings)
    if not settings.take("rope.scaling.finetuned", bool, True):  # Granite's switch for RoPE.
        config |= {
            "model_type": "granitemoehybrid",
            "layer_types": [FULL] * config["num_hidden_layers"],
            "num_local_experts": 0,
            "shared_intermediate_size": config["intermediate_size"],
        }
    usual = 1 / math.sqrt(config["head_dim"])
    return config | {
        "embedding_multiplier": settings.take_unless_off("embedding_scale", Positive) or 1.0,
        "attention_multiplier": settings.take_unless_off("attention.scale", Positive) or usual,
        "residual_multiplier": settings.take_unless_off("residual_scale", Positive) or 1.0,
        "logits_scaling": settings.take("logit_scale", Positive),
    }


def gemma2(settings: Settings) -> Config:
    window = settings.take("attention.sliding_window", Length, 4096)
    return _gemma(settings, window, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": settings.take("attn_logit_softcapping", Positive, 50.0),
        "final_logit_softcapping": settings.take("final_logit_softcapping", Positive, 30.0),
    }


def gemma3(settings: Settings) -> Config:
    window = settings.take_unless_off("attention.sliding_window", Length)
    return _gemma(settings, window, period=6, layers_of_27b=62) | {
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, DEFAULT_THETA),
        "final_logit_softcapping": settings.take_unless_off("final_logit_softcapping", Positive),
    }


def _gemma(settings: Settings, window: int | None, period: int, layers_of_27b: int) -> Config:
    config = decoder_config(settings)
    layers = config["num_hidden_layers"]
    # No file stores the scale of scores. llama.cpp knows the one exception by its depth.
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": width_per_head if layers == layers_of_27b else config["head_dim"],
        "sliding_window": window,
        "layer_types": layer_types(settings, layers, window, period),
    }


def layer_types(settings: Settings, layers: int, window: int | None, period: int) -> list[str]:
    sliding = settings.take("attention.sliding_window_pattern", Count | list[bool], period)
    if isinstance(sliding, int):
        sliding = [(layer + 1) % sliding != 0 for layer in range(layers)]
    return [SLIDING if slides and window else FULL for slides in sliding]


def olmo(settings: Settings) -> Config:
    config = decoder_config(settings)
    window = settings.take_unless_off("attention.sliding_window", Length)
    return config | {
        "sliding_window": window,
        "layer_types": layer_types(settings, config["num_hidden_layers"], window, period=4),
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, None),
    }


def mistral3(settings: Settings) -> Config:
    config = decoder_config(settings)
    # A file keeps only one of YaRN's two weights. llama.cpp takes the other to be 1.
    if weight := settings.take_unless_off("rope.scaling.yarn_log_multiplier", Positive):
        config["rope_scaling"] |= {"mscale": 1.0, "mscale_all_dim": weight}
    beta = settings.take_unless_off("attention.temperature_scale", Positive)
    return config | {"llama_4_scaling_beta": beta or 0.0}


def gpt2(settings: Settings) -> Config:
    return {
        "n_positions": settings.take("context_length", Length),
        "n_embd": settings.take("embedding_length", Width),
        "n_inner": settings.take("feed_forward_length", Width),
        "n_layer": settings.take("block_count", Count),
        "n_head": settings.take("attention.head_count", Count),
        "layer_norm_epsilon": settings.take("attention.layer_norm_epsilon", Epsilon),
    }
