"""The configs that benchmarks.real_widths runs: one entry for each published model.

Widths and head counts are the model's own. So that an entry takes under 4 GB in float32 and a short
prompt passes every boundary, it has few layers and experts, a small vocabulary and short windows.
"""

from tests.models.cases import PIXTRAL, QWEN_TOWER

NUM_TOKENS = 160
WINDOW = 128

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}


def _text(model_type: str, width: int, mlp: int, heads: int, kv_heads: int, **rest) -> dict:
    return {
        "model_type": model_type,
        "vocab_size": 4096,
        "num_hidden_layers": 2,
        "max_position_embeddings": 1024,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    } | rest


_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": WINDOW}
_MINISTRAL_ROPE = {"rope_theta": 1e6, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}

_DELTA_NET = {"layer_types": [_LINEAR, _FULL, _LINEAR], "num_hidden_layers": 3, "head_dim": 256}
_GEMMA4 = {
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
_ONE_PAIR = {"layer_types": [_SLIDING, _FULL], "num_hidden_layers": 2, "attention_k_eq_v": True}


def _experts(count: int, top_k: int, width: int, **rest) -> dict:
    return {
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
    } | rest


# Whole, for timing.
QWEN35_SMALL = _text(
    "qwen3_5_text",
    *(1024, 3584, 8, 2),
    vocab_size=248320,
    num_hidden_layers=24,
    max_position_embeddings=32768,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
    rope_parameters=_MROPE,
)
WIDTHS_7B = _text(
    "llama",
    *(4096, 14336, 32, 8),
    vocab_size=49152,
    num_hidden_layers=4,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)

# The layers of SmolLM2-360M and Qwen3-1.7B, and those of Qwen3.5-2B that attend, as Llama's.
_LONG = {"vocab_size": 49152, "max_position_embeddings": 16384, "tie_word_embeddings": True}
LAYERS = {
    "heads-64": _text("llama", 960, 2560, 15, 5, **_LONG),
    "heads-128": _text("llama", 2048, 6144, 16, 8, **_LONG),
    "heads-256": _text("llama", 2048, 6144, 8, 2, **_LONG),
}

MODELS = {
    "Mixtral-8x7B": _text("mixtral", 4096, 14336, 32, 8, num_hidden_layers=1, num_local_experts=3),
    "Qwen3-30B-A3B": _text(
        "qwen3_moe", 2048, 6144, 32, 4, head_dim=128, **_experts(32, 8, 768, norm_topk_prob=True)
    ),
    "gpt-oss-20b": _text(
        "gpt_oss", 2880, 2880, 64, 8, num_local_experts=8, max_position_embeddings=131072
    ),
    "LFM2-1.2B": _text("lfm2", 2048, 12288, 32, 8, layer_types=[_FULL, "conv"]),
    "LFM2-8B-A1B": _text(
        "lfm2_moe",
        *(2048, 7168, 32, 8),
        layer_types=[_FULL, "conv"],
        **_experts(32, 4, 1792, num_dense_layers=1),
    ),
    "Qwen3.5-4B": {
        "model_type": "qwen3_5",
        "text_config": _text(
            "qwen3_5_text", 2560, 9216, 16, 4, **_DELTA_NET, rope_parameters=_MROPE
        ),
        "vision_config": QWEN_TOWER,
    },
    "Qwen3.5-35B-A3B": _text(
        "qwen3_5_moe_text",
        2048,
        512,
        16,
        2,
        **_DELTA_NET,
        **_experts(32, 8, 512),
        rope_parameters=_MROPE,
    ),
    "Qwen3-Next-80B-A3B": _text(
        "qwen3_next", 2048, 5120, 16, 2, **_DELTA_NET, **_experts(32, 10, 512)
    ),
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": _text(
            "gemma4_text",
            *(1536, 6144, 8, 1),
            **_GEMMA4,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            vocab_size_per_layer_input=4096,
        ),
    },
    "gemma-4-26B-A4B": _text(
        "gemma4_text",
        *(2816, 2112, 16, 8),
        **_GEMMA4 | _ONE_PAIR,
        num_global_key_value_heads=2,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=32,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gemma-4-12B": _text(
        "gemma4_unified_text",
        3840,
        15360,
        16,
        8,
        **_GEMMA4 | _ONE_PAIR,
        num_global_key_value_heads=1,
    ),
    "Olmo-3-7B": _text(
        "olmo3",
        *(4096, 11008, 32, 32),
        layer_types=[_SLIDING, _FULL],
        sliding_window=WINDOW,
        rope_scaling=_YARN,
    ),
    "granite-4.0-h-tiny": _text(
        "granitemoehybrid",
        *(1536, 512, 12, 4),
        layer_types=[_LINEAR, _FULL],
        mamba_n_heads=48,
        mamba_d_state=128,
        num_local_experts=16,
        num_experts_per_tok=6,
        attention_multiplier=0.0078125,
    ),
    "Nemotron-3-Nano-30B-A3B": _text(
        "nemotron_h",
        *(2688, 1856, 32, 2),
        num_hidden_layers=3,
        hybrid_override_pattern="M*E",
        mamba_num_heads=64,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        routed_scaling_factor=2.5,
    ),
    "GLM-4.7-Flash": _text(
        "glm4_moe_lite", 2048, 10240, 20, 20, n_routed_experts=8, first_k_dense_replace=1
    ),
    "Ministral-3-3B": {
        "model_type": "mistral3",
        "text_config": _text(
            "ministral3", 3072, 9216, 32, 8, rope_parameters=_YARN | _MINISTRAL_ROPE
        ),
        "vision_config": PIXTRAL,
    },
}
