"""The settings of architectures in which some layers keep a state in place of keys and values."""

from typing import Literal

from tokenmill.models.decoder import FULL
from tokenmill.models.definition import Config, Count, Index, Positive, Taps, Width
from tokenmill.models.gguf.experts import take_narrow_experts
from tokenmill.models.gguf.settings import Settings, decoder_config
from tokenmill.models.lfm2 import CONV
from tokenmill.models.qwen3_5 import LINEAR


def lfm2(settings: Settings) -> Config:
    kv_heads = settings.take_for_each_layer("attention.head_count_kv", Index)
    return decoder_config(settings) | {
        "layer_types": [FULL if count else CONV for count in kv_heads],
        "conv_L_cache": settings.take("shortconv.l_cache", Taps),
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(settings: Settings) -> Config:
    settings.take("expert_gating_func", Literal[2])  # The sigmoid.
    config = take_narrow_experts(settings) | lfm2(settings)
    return config | {
        "num_dense_layers": settings.take("leading_dense_block_count", Index),
        "routed_scaling_factor": settings.take_unless_off("expert_weights_scale", Positive) or 1.0,
    }


def qwen35(settings: Settings) -> Config:
    config = decoder_config(settings)
    layers = config["num_hidden_layers"] - settings.take("nextn_predict_layers", Index, 0)
    heads = settings.take("ssm.time_step_rank", Count)
    settings.take("rope.dimension_sections", list[int], None)  # For text, all axes are equal.
    # The tensors show each layer's type.
    settings.take("full_attention_interval", Count, None)
    settings.take("attention.recurrent_layers", list[bool], None)
    is_linear = [f"blk.{layer}.ssm_conv1d.weight" in settings.tensors for layer in range(layers)]
    return config | {
        "num_hidden_layers": layers,
        "layer_types": [LINEAR if each else FULL for each in is_linear],
        "linear_conv_kernel_dim": settings.take("ssm.conv_kernel", Taps),
        "linear_key_head_dim": settings.take("ssm.state_size", Width),
        "linear_value_head_dim": settings.take("ssm.inner_size", Width) // heads,
        "linear_num_key_heads": settings.take("ssm.group_count", Count),
        "linear_num_value_heads": heads,
    }


def qwen35_moe(settings: Settings) -> Config:
    config = take_narrow_experts(settings) | qwen35(settings)
    shared = settings.take("expert_shared_feed_forward_length", Width)
    return config | {"shared_expert_intermediate_size": shared}
