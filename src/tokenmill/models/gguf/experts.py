"""The settings of architectures that have a mixture of experts."""

from tokenmill.models.definition import Config, Count, Length, Width
from tokenmill.models.gguf import dense
from tokenmill.models.gguf.settings import Settings, decoder_config


def take_experts(settings: Settings) -> Config:
    """Call it before `decoder_config`, which refuses experts."""
    return {
        "num_local_experts": settings.take("expert_count", Count),
        "num_experts_per_tok": settings.take("expert_used_count", Count),
    }


def take_narrow_experts(settings: Settings) -> Config:
    """The same, where experts have a width of their own, and perhaps no layer has an MLP."""
    width = settings.take("expert_feed_forward_length", Width)
    settings.set_default("feed_forward_length", width)
    return take_experts(settings) | {"moe_intermediate_size": width}


def mixtral(settings: Settings) -> Config:
    return take_experts(settings) | dense.llama(settings) | {"model_type": "mixtral"}


def granite(settings: Settings) -> Config:
    return take_experts(settings) | dense.granite(settings)


def qwen3(settings: Settings) -> Config:
    return take_narrow_experts(settings) | decoder_config(settings) | {"norm_topk_prob": True}


def gpt_oss(settings: Settings) -> Config:
    config = take_narrow_experts(settings) | decoder_config(settings)
    window = settings.take("attention.sliding_window", Length)
    return config | {
        "intermediate_size": config["moe_intermediate_size"],
        "sliding_window": window,
        "layer_types": dense.layer_types(settings, config["num_hidden_layers"], window, period=2),
        "rope_scaling": config["rope_scaling"] | {"truncate": False},  # No file says so.
    }
