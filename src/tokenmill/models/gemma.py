"""Gemma 2 and Gemma 3, and the text model inside a Gemma 3 that also reads images."""

import math

import numpy as np

from tokenmill.checkpoint.tensors import Vector
from tokenmill.models.builder import Builder
from tokenmill.models.definition import Config, Count, Length, Positive, Width
from tokenmill.models.module import Module
from tokenmill.models.ops import Columns, Rope
from tokenmill.models.rope import RopeSettings, Scaling, Theta, respell_rope
from tokenmill.models.windowed import FULL, SLIDING, Windowed


class Gemma2(Windowed, frozen=True, kw_only=True):
    """Llama with a norm after each block too, scaled embeddings and soft caps."""

    architecture = "Gemma2ForCausalLM"
    model_type = "gemma2"

    vocab_size: Width = 256000
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Width | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    max_position_embeddings: Length = 8192
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    use_bidirectional_attention: bool | None = None

    def layer(
        self, plan: Builder, x: Columns, w: Module, rope: Rope | None, window: int | None
    ) -> None:
        normed = self.norm(plan, x, w.input_layernorm)
        mixed = self.attention(plan, normed, w.self_attn, rope, window)
        self.norm(plan, mixed, w.post_attention_layernorm, add_to=x)
        fed = self.mlp(plan, self.norm(plan, x, w.pre_feedforward_layernorm), w.mlp)
        self.norm(plan, fed, w.post_feedforward_layernorm, add_to=x)

    def norm_weight(self, w: Module, width: int) -> Vector:
        return w.vector(width) + np.float32(1)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden_size)

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    @property
    def score_soft_cap(self) -> float | None:
        return self.attn_logit_softcapping

    @property
    def logit_soft_cap(self) -> float | None:
        return self.final_logit_softcapping

    @classmethod
    def respell(cls, config: Config) -> Config:
        respelled = super().respell(config)
        respelled.pop("hidden_act", None)  # Gemma's configs have it, but it is not what they use.
        if respelled.get("hidden_activation") is not None:
            respelled["hidden_act"] = respelled["hidden_activation"]
        return respelled

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is not supported: it is for embeddings")
        super().__post_init__()


class Gemma3(Gemma2, frozen=True, kw_only=True):
    """Gemma 2 with norms on the heads in place of a cap, and its own RoPE for windowed layers."""

    architecture = "Gemma3ForCausalLM"
    model_type = "gemma3_text"
    norms_heads = True

    vocab_size: Width = 262208
    max_position_embeddings: Length = 131072
    attn_logit_softcapping: None = None  # transformers ignores a cap here, so one is refused.
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = False
    sliding_window_pattern: Count = 6
    rope_theta: Theta = 1e6
    rope_local_base_freq: Theta = 1e4
    rope_local_scaling: Scaling | None = None  # Comes only from rope_parameters.

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope_settings(self, layer: int) -> RopeSettings | None:
        if self.slides(layer):
            return self.rope_with(self.rope_local_base_freq, self.rope_local_scaling)
        return super().rope_settings(layer)

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings  # Here it already counts the scaling's factor.

    @classmethod
    def respell(cls, config: Config) -> Config:
        by_type = config.get("rope_parameters")
        if not isinstance(by_type, dict) or not by_type.keys() & {FULL, SLIDING}:
            return super().respell(config)
        respelled = super().respell(config | {"rope_parameters": by_type.get(FULL)})
        local = respell_rope({"rope_parameters": by_type.get(SLIDING)})
        names = {"rope_theta": "rope_local_base_freq", "rope_scaling": "rope_local_scaling"}
        return respelled | {names.get(name, name): value for name, value in local.items()}


class Gemma3WithVision(Gemma3, frozen=True, kw_only=True):
    """Runs the text model alone. The vision tower is never read."""

    architecture = "Gemma3ForConditionalGeneration"
    model_type = "gemma3"
    decoder_names = ("language_model.model", "model.language_model", "language_model")
    head_names = ("language_model.lm_head", "lm_head")

    @classmethod
    def respell(cls, config: Config) -> Config:
        text_config = config.get("text_config") or {}
        if not isinstance(text_config, dict):
            raise ValueError("text_config must be an object")
        flat = config | text_config
        if config.get("tie_word_embeddings") is not None:  # The outer model has the output layer.
            flat["tie_word_embeddings"] = config["tie_word_embeddings"]
        return super().respell(flat)
