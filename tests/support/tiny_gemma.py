"""A Gemma 4 that mostly counts, and assistants that know it, made without torch.

Tokens have orthogonal embeddings, so a matrix can move each to the next. The layers add noise.
"""

import numpy as np

from tests.support.gguf_model import quantized, write_gguf
from tests.support.tiny_model import write_llama

SIZE = 128  # Of the vocabulary, and the width.
WINDOW = 20
GEMMA = {
    "model_type": "gemma4_text",
    "vocab_size": SIZE,
    "hidden_size": SIZE,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "max_position_embeddings": 512,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": False,
}
_TABLE = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
_GGUF_NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj.": ".",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
}


def write_gemma(path):
    """A folder, or a file if the name ends in .gguf."""
    tensors = _layers(has_keys=True) | {"model.embed_tokens.weight": _TABLE}
    tensors["lm_head.weight"] = np.roll(_TABLE, 1, axis=0)
    if path.suffix != ".gguf":
        return write_llama(path, GEMMA, tensors)
    return write_as_gguf(path, "gemma4", GEMMA, tensors)


def write_assistant(path, reads="token", centroids=False, **changes):
    """It guesses from the "token" alone or the "state" alone. With "nothing" it is always wrong."""
    steps = {"token": 1, "state": 2, "nothing": 50}[reads]
    one, zero = np.eye(SIZE), np.zeros((SIZE, SIZE))
    head = np.roll(_TABLE, steps, axis=0)
    tensors = _layers(has_keys=False) | {
        "model.embed_tokens.weight": head,
        "pre_projection.weight": np.hstack([zero, one] if reads == "state" else [one, zero]),
        "post_projection.weight": _TABLE.T @ np.roll(_TABLE, 1, axis=0),
    }
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": SIZE}
    config["text_config"] = text = GEMMA | {"tie_word_embeddings": True} | changes
    if path.suffix == ".gguf":
        return write_as_gguf(path, "gemma4-assistant", text, tensors)
    if centroids:
        order = np.random.default_rng(1).permutation(SIZE)
        tensors["masked_embedding.token_ordering"] = "I64", order
        tensors["masked_embedding.centroids.weight"] = head[order].reshape(16, -1, SIZE).sum(1)
        config |= {"use_ordered_embeddings": True, "num_centroids": 16}
        config["centroid_intermediate_top_k"] = 3
    return write_llama(path, config, tensors)


def write_as_gguf(path, architecture, config, tensors, dtype="BF16"):
    """With the keys and names of llama.cpp's converter, which drops an assistant's centroids."""
    sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    heads, full_size = config["num_key_value_heads"], config["global_head_dim"]
    full_heads = config.get("num_global_key_value_heads") or heads
    settings = {
        "block_count": len(sliding),
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": [heads if each else full_heads for each in sliding],
        "attention.key_length": full_size,
        "attention.key_length_swa": config["head_dim"],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": sliding,
        "rope.freq_base": 1e6,
    }
    if "post_projection.weight" in tensors:
        settings["embedding_length_out"] = len(tensors["post_projection.weight"])
        settings["nextn_predict_layers"] = settings["attention.shared_kv_layers"] = len(sliding)
    stored = {"rope_freqs.weight": np.where(np.arange(full_size // 2) < full_size // 8, 1, 1e30)}
    for name, values in tensors.items():
        for old, new in _GGUF_NAMES.items():
            name = name.replace(old, new)
        if "masked_embedding" not in name:
            stored[name] = quantized(np.float32(values), dtype) if values.ndim > 1 else values
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, architecture, metadata | {"tokenizer.ggml.model": "none"}, stored)


def _layers(has_keys):
    random, tensors = np.random.default_rng(2), {"model.norm.weight": np.ones(SIZE)}
    for index, size in enumerate((32, 64)):
        shapes = {"self_attn.q_proj": (2 * size, SIZE), "self_attn.o_proj": (SIZE, 2 * size)}
        shapes |= {"mlp.gate_proj": (64, SIZE), "mlp.up_proj": (64, SIZE)}
        shapes["mlp.down_proj"] = SIZE, 64
        layer = {"self_attn.q_norm": np.ones(size)}
        if has_keys:
            shapes |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (size, SIZE))
            layer["self_attn.k_norm"] = np.full(size, size**-0.5)
        layer |= {name: random.normal(0, shape[1] ** -0.5, shape) for name, shape in shapes.items()}
        for name in "input", "pre_feedforward":
            layer[f"{name}_layernorm"] = np.ones(SIZE)
        for name in "post_attention", "post_feedforward":
            layer[f"{name}_layernorm"] = np.full(SIZE, 0.3 if has_keys else 0.1)
        tensors |= {f"model.layers.{index}.{name}.weight": value for name, value in layer.items()}
        tensors[f"model.layers.{index}.layer_scalar"] = np.ones(1)
    return tensors
