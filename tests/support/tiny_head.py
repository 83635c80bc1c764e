"""Qwen3.5 with its MTP layer, made without torch, as safetensors or as GGUF."""

import re

import gguf
import numpy as np

from tests.models.gguf import variants
from tests.support.gguf_model import write_gguf

LINEAR, FULL = "linear_attention", "full_attention"
HEAD_CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "max_position_embeddings": 512,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [3, 3, 2]},
}
_NEXTN = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def shapes(config):
    """Of every tensor, by its name in a checkpoint."""
    width, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    found = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        found["lm_head.weight"] = table
    found |= {f"mtp.{name}.weight": (width,) for name in _NEXTN}
    found["mtp.fc.weight"] = (width, 2 * width)
    layers = {f"model.layers.{index}": kind for index, kind in enumerate(config["layer_types"])}
    for layer, kind in (layers | {"mtp.layers.0": FULL}).items():
        own = (_attention if kind == FULL else _delta_net)(config) | _feed_forward(config)
        own |= {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        found |= {f"{layer}.{name}": shape for name, shape in own.items()}
    return found


def _attention(config):
    width, size = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    own = {"q_proj": (2 * q, width), "k_proj": (kv, width), "v_proj": (kv, width)}
    own |= {"o_proj": (width, q), "q_norm": (size,), "k_norm": (size,)}
    return {f"self_attn.{name}.weight": shape for name, shape in own.items()}


def _delta_net(config):
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    mixed = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    own = {"in_proj_qkv": (mixed, width), "in_proj_z": (values, width), "out_proj": (width, values)}
    own |= {"in_proj_a": (heads, width), "in_proj_b": (heads, width), "conv1d": (mixed, 1, 4)}
    own |= {"norm": (config["linear_value_head_dim"],)}
    own = {f"{name}.weight": shape for name, shape in own.items()}
    own |= {"A_log": (heads,), "dt_bias": (heads,)}
    return {f"linear_attn.{name}": shape for name, shape in own.items()}


def _feed_forward(config):
    width, count = config["hidden_size"], config.get("num_experts")

    def mlp(prefix, inner, *outer):
        own = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        end = "" if outer else ".weight"
        return {f"{prefix}.{name}_proj{end}": (*outer, *shape) for name, shape in own.items()}

    if not count:
        return mlp("mlp", config["intermediate_size"])
    own = {"mlp.gate.weight": (count, width), "mlp.shared_expert_gate.weight": (1, width)}
    own |= mlp("mlp.shared_expert", config["shared_expert_intermediate_size"])
    return own | mlp("mlp.experts", config["moe_intermediate_size"], count)


def random_tensors(config=HEAD_CONFIG, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: random.uniform(-0.5, 0.5, shape)
        if len(shape) == 1
        else random.normal(0, shape[-1] ** -0.5, shape)
        for name, shape in shapes(config).items()
    }


def counting_tensors(config=HEAD_CONFIG):
    """Token t is mostly followed by t + 1. The head knows that, if it gets the right states."""
    tensors, same = random_tensors(config), np.eye(config["hidden_size"])
    for name in tensors:
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensors[name] *= 0.1
        elif "layers" not in name:
            tensors[name] *= 0
    following = np.roll(same, 1, axis=0)
    return tensors | {
        "model.embed_tokens.weight": same * 8,
        "lm_head.weight": following * 0.7,
        "mtp.fc.weight": np.hstack([same * 0.2, following]),
    }


def gguf_name(name, config):
    """As llama.cpp's converter has it: the head is one more block."""
    last = config["num_hidden_layers"]
    if own := re.fullmatch(r"mtp\.(\w+)\.weight", name):
        return f"blk.{last}.nextn.{_NEXTN[own[1]]}.weight"
    name = name.replace("mtp.layers.0", f"model.layers.{last}")
    if name.endswith("dt_bias"):
        return f"blk.{name.split('.')[2]}.ssm_dt.bias"
    kind = gguf.MODEL_ARCH.QWEN35MOE if "num_experts" in config else gguf.MODEL_ARCH.QWEN35
    name += ".weight" * name.endswith("_proj")
    return gguf.get_tensor_name_map(kind, last + 1).get_name(name, (".weight",))


def gguf_tensors(tensors, config):
    """In float32, with the converter's changes."""
    stored = {}
    for name, values in tensors.items():
        values = values.astype(np.float32) + ("pre_fc_norm" in name)
        for changed, each in variants.tensors({name: values}, config, "qwen35").items():
            stored[changed if changed.startswith("blk.") else gguf_name(changed, config)] = each
    return stored


def write_head_gguf(path, config, stored):
    architecture, size = "qwen35moe" if "num_experts" in config else "qwen35", config["head_dim"]
    settings = {
        "block_count": config["num_hidden_layers"] + 1,
        "nextn_predict_layers": 1,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
        "rope.dimension_count": size // 4,
    } | variants.settings({"linear_conv_kernel_dim": 4} | config, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return write_gguf(path, architecture, metadata | {"tokenizer.ggml.model": "none"}, stored)
