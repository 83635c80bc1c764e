"""A few random layers of each model with a drafting head, at its published shapes, as GGUF."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.gguf_model import Blocks, random_blocks
from tests.support.tiny_gemma import assistant_shapes, layer_shapes, write_as_gguf
from tests.support.tiny_head import FULL, HEAD_CONFIG, LINEAR, gguf_name, shapes, write_head_gguf

_SLIDING = "sliding_attention"
_QWEN_VOCAB_SIZE, _QWEN_LAYERS = 248320, [LINEAR] * 3 + [FULL]
_GEMMA_VOCAB_SIZE, _GEMMA_LAYERS, _NUM_CENTROIDS = 262144, [_SLIDING] * 5 + [FULL], 2048


class HeadModel(NamedTuple):
    write: Callable[[Path, str], Path]  # Into this folder, in this format.
    scale: float  # The model's layers, for each one that is written.
    accepted: tuple[float, float]  # The least and the most that are published, of three drafts.
    formats: tuple[str, ...] = ("Q4_K_M", "Q8_0")


def _random_matrix(dtype: str, shape: tuple[int, ...], rng: np.random.Generator) -> Blocks:
    rows = math.prod(shape[:-1])
    some = random_blocks(dtype, min(rows, 509), shape[-1], rng, shape[-1] ** -0.5).data
    return Blocks(dtype, np.resize(some, (*shape[:-1], some.shape[1])))


def _qwen(width: int, mlp: int, heads: int, kv_heads: int, value_heads: int, **rest) -> dict:
    return HEAD_CONFIG | {
        "vocab_size": _QWEN_VOCAB_SIZE,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": len(_QWEN_LAYERS),
        "layer_types": _QWEN_LAYERS,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,  # A step reads as much either way.
        "rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        **rest,
    }


def _qwen_tensor(name: str, shape: tuple[int, ...], form: str) -> Blocks | np.ndarray:
    rng = np.random.default_rng(len(name))
    if name.endswith("ssm_a"):
        return -rng.uniform(0.1, 1, shape)
    if len(shape) == 1:
        return rng.uniform(0.5, 1.5, shape)
    if "conv1d" in name or "gate_inp" in name:
        return rng.normal(0, shape[-1] ** -0.5, (shape[0], shape[-1]))
    # Q4_K_M has more bits in the output matrix, and in half of these.
    is_wider = name.startswith(("token_embd", "blk.0.ffn_down", "blk.3.ffn_down", "blk.3.attn_v"))
    return _random_matrix(form if form == "Q8_0" else "Q6_K" if is_wider else "Q4_K", shape, rng)


def _write_qwen(config: dict, folder: Path, form: str) -> Path:
    named = {gguf_name(name, config): shape for name, shape in shapes(config).items()}
    tensors = {name: _qwen_tensor(name, shape, form) for name, shape in named.items()}
    return write_head_gguf(folder / "model.gguf", config, tensors)


def _sizes(width: int, mlp: int, heads: int) -> dict:
    return {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads}


def _gemma_tensors(shapes: dict[str, tuple[int, ...]], form: str) -> dict[str, Blocks | np.ndarray]:
    rng, tensors = np.random.default_rng(0), {}
    # Q4_K_M has more bits in the output matrix, and in half of these.
    wider = [f"{layer}.{it}" for layer in (0, 2, 4) for it in ("mlp.down_proj", "self_attn.v_proj")]
    for name, shape in shapes.items():
        is_wider = any(part in name for part in (*wider, "embed_tokens"))
        dtype = form if form == "Q8_0" else "Q6_K" if is_wider else "Q4_K"
        tensors[name] = (
            np.full(shape, 0.5) if len(shape) == 1 else _random_matrix(dtype, shape, rng)
        )
    return tensors


def _write_gemma(config: dict, changes: dict, folder: Path, form: str) -> Path:
    """`changes` make its assistant, which is in Q8_0."""
    shapes = layer_shapes(config, has_keys=True)
    shapes["model.embed_tokens.weight"] = _GEMMA_VOCAB_SIZE, config["hidden_size"]
    model = write_as_gguf(folder / "model.gguf", "gemma4", config, _gemma_tensors(shapes, form))

    own = config | changes | {"layer_types": [_SLIDING] * 3 + [FULL]}
    own["backbone_hidden_size"] = config["hidden_size"]
    shapes, order = assistant_shapes(own), {}
    if changes.get("centroids"):
        shapes["masked_embedding.centroids.weight"] = _NUM_CENTROIDS, own["hidden_size"]
        order["masked_embedding.token_ordering"] = np.random.default_rng(0).permutation(
            _GEMMA_VOCAB_SIZE
        )
    tensors = _gemma_tensors(shapes, "Q8_0") | order
    write_as_gguf(folder / "mtp-model.gguf", "gemma4-assistant", own, tensors)
    return model


def _qwen_model(config: dict, num_layers: int) -> HeadModel:
    """llama.cpp's PR 23287 has the acceptance, for Qwen3.6-35B-A3B."""
    return HeadModel(partial(_write_qwen, config), num_layers / len(_QWEN_LAYERS), (0.58, 0.79))


def _gemma_model(config: dict, num_layers: int, assistant: dict) -> HeadModel:
    """llama.cpp's PR 23398 has the acceptance, for the 31B on Python code and factual answers."""
    write = partial(_write_gemma, _GEMMA | config, assistant)
    return HeadModel(write, num_layers / len(_GEMMA_LAYERS), (0.58, 0.70))


_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_EXPERTS |= {"shared_expert_intermediate_size": 512}
_GEMMA = {"vocab_size": _GEMMA_VOCAB_SIZE, "head_dim": 256, "global_head_dim": 512}
_GEMMA |= {"max_position_embeddings": 1024, "layer_types": _GEMMA_LAYERS}
# Its inputs for each layer and its shared keys are left out.
_E4B = _sizes(2560, 10240, 8) | {"num_key_value_heads": 2, "sliding_window": 512}
_12B = _sizes(3840, 15360, 16) | {"num_key_value_heads": 8, "sliding_window": 1024}
_12B |= {"num_global_key_value_heads": 1, "attention_k_eq_v": True}

MODELS = {
    "Qwen3.5-0.8B": _qwen_model(_qwen(1024, 3584, 8, 2, 16), 24),
    "Qwen3.5-4B": _qwen_model(_qwen(2560, 9216, 16, 4, 32), 32),
    "Qwen3.5-9B": _qwen_model(_qwen(4096, 12288, 16, 4, 32), 32),
    "Qwen3.5-35B-A3B": _qwen_model(_qwen(2048, 512, 16, 2, 32, **_EXPERTS), 40)._replace(
        formats=("Q4_K_M",)
    ),
    "gemma-4-E4B": _gemma_model(_E4B, 42, _sizes(256, 2048, 4) | {"centroids": True}),
    "gemma-4-12B": _gemma_model(_12B, 48, _sizes(1024, 8192, 16)),
}
