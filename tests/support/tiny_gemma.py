"""A Gemma 4 that mostly counts, and assistants that know it, made without torch.

Tokens have orthogonal embeddings, so a matrix can move each to the next. The layers add noise.
"""

import numpy as np

from tests.support.gguf_model import Blocks, quantized, write_gguf
from tests.support.tiny_model import write_llama

SIZE = 128  # Of the vocabulary, and the width.
WINDOW = 20
GEMMA = {
    "model_type": "gemma4_text",
    "vocab_size": SIZE,
    "hidden_size": SIZE,
    "intermediate_size": 1536,  # So that a step costs several guesses.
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
_NARROW = GEMMA | {"intermediate_size": 32, "tie_word_embeddings": True}
_TABLE = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
_GGUF_NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "masked_embedding.token_ordering": "masked_embd_ordering",
    "masked_embedding.": "masked_embd_",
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
    tensors = _layers(GEMMA, has_keys=True) | {"model.embed_tokens.weight": _TABLE}
    tensors["lm_head.weight"] = np.roll(_TABLE, 1, axis=0)
    if path.suffix != ".gguf":
        return write_llama(path, GEMMA, tensors)
    return write_as_gguf(path, "gemma4", GEMMA, tensors)


def write_assistant(path, reads="token", centroids=False, **changes):
    """It guesses from the "token" alone or the "state" alone. With "nothing" it is always wrong."""
    steps = {"token": 1, "state": 2, "nothing": 50}[reads]
    one, zero = np.eye(SIZE), np.zeros((SIZE, SIZE))
    head = np.roll(_TABLE, steps, axis=0)
    tensors = _layers(_NARROW, has_keys=False) | {
        "model.embed_tokens.weight": head,
        "pre_projection.weight": np.hstack([zero, one] if reads == "state" else [one, zero]),
        "post_projection.weight": _TABLE.T @ np.roll(_TABLE, 1, axis=0),
    }
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": SIZE}
    config["text_config"] = text = _NARROW | changes
    if path.suffix == ".gguf":
        return write_as_gguf(path, "gemma4-assistant", config | text, tensors)
    if centroids:
        order = np.random.default_rng(1).permutation(SIZE)
        tensors["masked_embedding.token_ordering"] = "I64", order
        tensors["masked_embedding.centroids.weight"] = head[order].reshape(16, -1, SIZE).sum(1)
        config |= {"use_ordered_embeddings": True, "num_centroids": 16}
        config["centroid_intermediate_top_k"] = 3
    return write_llama(path, config, tensors)


def write_as_gguf(path, architecture, config, tensors, dtype="BF16"):
    """With the keys and names of llama.cpp."""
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
    if architecture == "gemma4-assistant":
        settings["embedding_length_out"] = config["backbone_hidden_size"]
        settings["centroid_top_k"] = config.get("centroid_intermediate_top_k")
        settings["nextn_predict_layers"] = settings["attention.shared_kv_layers"] = len(sliding)
    stored = {"rope_freqs.weight": np.where(np.arange(full_size // 2) < full_size // 8, 1, 1e30)}
    for name, values in tensors.items():
        for old, new in _GGUF_NAMES.items():
            name = name.replace(old, new)
        if name == "masked_embd_ordering":
            stored[name] = Blocks("I32", values.astype("<i4").view(np.uint8))
        else:
            is_ready = isinstance(values, Blocks) or values.ndim == 1
            stored[name] = values if is_ready else quantized(values, dtype)
    if architecture == "gemma4_mtp":
        _as_ik_llama_cpp_has_it(settings, stored, config)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, architecture, metadata | {"tokenizer.ggml.model": "none"}, stored)


def _as_ik_llama_cpp_has_it(settings, stored, config):
    """For an assistant with centroids."""
    settings["backbone_embedding_length"] = config["backbone_hidden_size"]
    settings["centroid_top_k"] = config["centroid_intermediate_top_k"]
    del stored["rope_freqs.weight"]
    for side in "pre", "post":
        stored[f"mtp_{side}_proj.weight"] = stored.pop(f"nextn.{side}_projection.weight")
    stored["mtp_centroids.weight"] = centroids = stored.pop("masked_embd_centroids.weight")
    places = np.argsort(stored.pop("masked_embd_ordering").data.view("<i4"))
    stored["mtp_token_ordering.weight"] = places // (len(places) // len(centroids.data))


def layer_shapes(config, has_keys):
    """Of the layers' tensors and the final norm."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {"model.norm.weight": (width,)}
    for index, kind in enumerate(config["layer_types"]):
        is_full = kind == "full_attention"
        size = config["global_head_dim" if is_full else "head_dim"]
        is_merged = is_full and config.get("attention_k_eq_v")
        kv_heads = config["num_global_key_value_heads" if is_merged else "num_key_value_heads"]
        q_width = size * config["num_attention_heads"]
        heads = {"q_proj": (q_width, width), "o_proj": (width, q_width), "q_norm": (size,)}
        if has_keys:
            names = ["k_proj"] if is_merged else ["k_proj", "v_proj"]
            heads |= dict.fromkeys(names, (kv_heads * size, width)) | {"k_norm": (size,)}
        layer = {f"self_attn.{name}": shape for name, shape in heads.items()}
        layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width))
        layer["mlp.down_proj"] = width, inner
        for name in "input", "post_attention", "pre_feedforward", "post_feedforward":
            layer[f"{name}_layernorm"] = (width,)
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
        shapes[f"model.layers.{index}.layer_scalar"] = (1,)
    return shapes


def assistant_shapes(config):
    width, target_width = config["hidden_size"], config["backbone_hidden_size"]
    return layer_shapes(config, has_keys=False) | {
        "model.embed_tokens.weight": (config["vocab_size"], width),
        "pre_projection.weight": (width, 2 * target_width),
        "post_projection.weight": (target_width, width),
    }


def _layers(config, has_keys):
    random, tensors = np.random.default_rng(2), {}
    for name, shape in layer_shapes(config, has_keys).items():
        if len(shape) == 2:
            tensors[name] = random.normal(0, shape[1] ** -0.5, shape)
        elif ".post_" in name:  # These set the noise.
            tensors[name] = np.full(shape, 1.4 if has_keys else 0.1)
        else:
            tensors[name] = np.full(shape, shape[0] ** -0.5 if "k_norm" in name else 1.0)
    return tensors
