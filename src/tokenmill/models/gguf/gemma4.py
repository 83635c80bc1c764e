"""The settings of Gemma 4, of which several differ between layers."""

from tokenmill.models.decoder import FULL
from tokenmill.models.definition import Config, Count, Index, Length, Positive, Width
from tokenmill.models.gguf.dense import layer_types
from tokenmill.models.gguf.experts import take_narrow_experts
from tokenmill.models.gguf.settings import DEFAULT_THETA, Settings, decoder_config
from tokenmill.models.rope import Theta

_STOPPED = 1e30  # The divisor of a frequency that is zero, to within float32.


def translate(settings: Settings) -> Config:
    experts = _experts(settings)
    kv_heads = settings.take_for_each_layer("attention.head_count_kv", Count)
    widths = settings.take_for_each_layer("feed_forward_length", Width)
    config = decoder_config(settings)
    window = settings.take("attention.sliding_window", Length)
    types = layer_types(settings, len(widths), window, period=6)

    local_size = settings.take("attention.key_length_swa", Width)
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        if settings.take(key, Width, local_size) != local_size:
            raise ValueError(f"{key} differs from attention.key_length_swa")
    shared = settings.take("attention.shared_kv_layers", Index, 0)
    own = len(widths) - shared
    is_doubled = len(set(widths)) > 1
    if is_doubled and widths != [widths[0]] * own + [2 * widths[0]] * shared:
        raise ValueError("feed_forward_length differs between layers in an unknown way")

    sizes = [config["head_dim"] if kind == FULL else local_size for kind in types]
    first_full = types.index(FULL) if FULL in types else 0
    table = settings.tensors.get("per_layer_token_embd.weight")
    config |= experts
    return config | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": is_doubled,
        "num_kv_shared_layers": shared,
        "sliding_window": window,
        "layer_types": types,
        "per_layer_config": {
            str(layer): {"head_dim": size, "num_key_value_heads": heads}
            for layer, (size, heads) in enumerate(zip(sizes, kv_heads, strict=False))
        },
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in settings.tensors,
        "rope_scaling": _proportional(config["rope_scaling"]),
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, DEFAULT_THETA),
        "final_logit_softcapping": settings.take_unless_off("final_logit_softcapping", Positive),
        "hidden_size_per_layer_input": settings.take("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": table.shape[0] if table and table.shape else 1,
    }


def _experts(settings: Settings) -> Config:
    if "blk.0.ffn_gate_inp.weight" not in settings.tensors:
        settings.take("expert_feed_forward_length", int, None)
        return {}
    experts = take_narrow_experts(settings)
    return {
        "enable_moe_block": True,
        "num_experts": experts["num_local_experts"],
        "top_k_experts": experts["num_experts_per_tok"],
        "moe_intermediate_size": experts["moe_intermediate_size"],
    }


def _proportional(scaling: Config) -> Config:
    divisors = scaling.get("short_factor") or []
    turning = divisors.count(1)
    if not turning or not all(each > _STOPPED / 2 for each in divisors[turning:]):
        raise ValueError("rope_freqs does not describe a proportional RoPE")
    # The half keeps a rounding from costing a pair.
    share = min(1, (turning + 0.5) / len(divisors))
    return {"rope_type": "proportional", "partial_rotary_factor": share}
