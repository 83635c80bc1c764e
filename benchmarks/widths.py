"""The configs that benchmarks.real_widths runs: one entry for each published model.

Widths and head counts are the model's own. So that an entry takes under 4 GB in float32 and a short
prompt passes every boundary, it has few layers, a small vocabulary and short windows and contexts.
"""

from tests.models.cases import PIXTRAL

NUM_TOKENS = 300
WINDOW = 128

_FULL, _SLIDING = "full_attention", "sliding_attention"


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

MODELS = {
    "Olmo-3-7B": _text(
        "olmo3",
        *(4096, 11008, 32, 32),
        layer_types=[_SLIDING, _FULL],
        sliding_window=WINDOW,
        rope_scaling=_YARN,
    ),
    "Ministral-3-3B": {
        "model_type": "mistral3",
        "text_config": _text(
            "ministral3", 3072, 9216, 32, 8, rope_parameters=_YARN | _MINISTRAL_ROPE
        ),
        "vision_config": PIXTRAL,
    },
}
