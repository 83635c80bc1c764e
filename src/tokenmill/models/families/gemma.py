"""Gemma 2 and Gemma 3, and the text model inside a Gemma 3 that also reads images."""

import dataclasses
import functools
import math

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Config, Count, Length, Positive, Width, text_modules
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import DEFAULT_THETA, Settings, decoder_config, layer_types
from tokenmill.models.module import Module
from tokenmill.models.rope import RopeSettings, Scaling, Theta, Unscaled, normalize_rope_by_type


def rename_activation(config: Config) -> Config:
    """Gemma's configs have hidden_act, but what they use is hidden_activation."""
    config = {name: value for name, value in config.items() if name != "hidden_act"}
    if config.get("hidden_activation") is not None:
        config["hidden_act"] = config["hidden_activation"]
    return config


def _gemma2_settings(settings: Settings) -> Config:
    window = settings.take("attention.sliding_window", Length, 4096)
    return _gguf_settings(settings, window, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": settings.take("attn_logit_softcapping", Positive, 50.0),
        "final_logit_softcapping": settings.take("final_logit_softcapping", Positive, 30.0),
    }


def _gemma3_settings(settings: Settings) -> Config:
    window = settings.take_unless_off("attention.sliding_window", Length)
    return _gguf_settings(settings, window, period=6, layers_of_27b=62) | {
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, DEFAULT_THETA),
        "final_logit_softcapping": settings.take_unless_off("final_logit_softcapping", Positive),
    }


def _embedding_settings(settings: Settings) -> Config:
    if not {"dense_2.weight", "dense_3.weight"} <= settings.tensors.keys():
        raise ValueError(
            "EmbeddingGemma's layers dense_2 and dense_3 are missing, so its vectors would be "
            "wrong. Take them from the original model with --hf-config-path, or use a file that "
            "was converted with --sentence-transformers-dense-modules"
        )
    for key in ("dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out"):
        settings.take(key, Width, None)  # The tensors have these sizes.
    return _gemma3_settings(settings) | {"is_causal": False}


def _gguf_settings(
    settings: Settings, window: int | None, period: int, layers_of_27b: int
) -> Config:
    config = decoder_config(settings)
    layers = config["num_hidden_layers"]
    # No file stores the scale of scores. llama.cpp knows the one exception by its depth.
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": width_per_head if layers == layers_of_27b else config["head_dim"],
        "sliding_window": window,
        "layer_types": layer_types(settings, layers, window, period),
    }


_NAMES = names.SANDWICH | names.HEAD_NORMS
_EMBEDDING_NAMES = _NAMES | names.weights(dense_2="dense_2", dense_3="dense_3")
_gguf = functools.partial(Architecture, norms_include_one=True)


class _GemmaSettings(Decoder, frozen=True, kw_only=True):
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Width | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    sliding_window: Length | None = 4096
    layer_types: tuple[str, ...] | None = None
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: bool | None = None

    @classmethod
    def respell(cls, config: Config) -> Config:
        return rename_activation(super().respell(config))

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is not supported: it is for embeddings")
        super().__post_init__()


class Gemma2(_GemmaSettings, frozen=True, kw_only=True):
    """Llama with a norm after each block too, scaled embeddings and soft caps."""

    architecture = "Gemma2ForCausalLM"
    model_type = "gemma2"
    gguf = (_gguf("gemma2", model_type, _gemma2_settings, names.SANDWICH),)

    vocab_size: Width = 256000
    max_position_embeddings: Length = 8192
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, model = Blocks(builder, self, norms_add_one=True), root.first_of(("model", ""))
        rope, windows = self.rotation.rope(max_model_len), self.windows()
        scale = 1 / math.sqrt(self.query_pre_attn_scalar)

        x = m.embed(model.embed_tokens, math.sqrt(self.hidden_size))
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
            mixed = m.attention(q, k, v, rope, windows[layer], scale, self.attn_logit_softcapping)
            attended = m.attention_output(mixed, w.self_attn.o_proj)
            m.norm(attended, w.post_attention_layernorm, add_to=x)
            fed = m.mlp(m.norm(x, w.pre_feedforward_layernorm), w.mlp)
            m.norm(fed, w.post_feedforward_layernorm, add_to=x)
        normed = m.norm(x, model.norm)
        m.logits(normed, root.lm_head, model.embed_tokens, self.final_logit_softcapping)

    def windows(self) -> list[int | None]:
        sliding = self.sliding_layers(self.layer_types, default=lambda layer: layer % 2 == 0)
        return [self.sliding_window if slides else None for slides in sliding]


class Gemma3(_GemmaSettings, frozen=True, kw_only=True):
    """Gemma 2 with norms on the heads in place of a cap, and a second RoPE for sliding layers."""

    architecture = "Gemma3ForCausalLM"
    model_type = "gemma3_text"
    aliases = (("Gemma3ForConditionalGeneration", "gemma3"),)
    gguf = (
        _gguf("gemma3", model_type, _gemma3_settings, _NAMES),
        _gguf("gemma-embedding", model_type, _embedding_settings, _EMBEDDING_NAMES),
    )

    vocab_size: Width = 262208
    max_position_embeddings: Length = 131072
    attn_logit_softcapping: None = None  # transformers ignores a cap here, so one is refused.
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = False
    sliding_window_pattern: Count = 6
    rope_theta: Theta = 1e6
    rope_local_base_freq: Theta = 1e4
    rope_local_scaling: Scaling | None = None  # Comes only from rope_parameters.

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m = Blocks(builder, self, norms_add_one=True)
        model, head = text_modules(root)
        global_rope = self.rotation.rope(max_model_len)
        local_rope = self.local_rotation.rope(max_model_len)
        local, windows = self.local_layers(), self.windows()
        scale = 1 / math.sqrt(self.query_pre_attn_scalar)

        x = m.embed(model.embed_tokens, math.sqrt(self.hidden_size))
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
            m.norm_heads(q, w.self_attn.q_norm)
            m.norm_heads(k, w.self_attn.k_norm)
            rope = local_rope if local[layer] else global_rope
            mixed = m.attention(q, k, v, rope, windows[layer], scale)
            attended = m.attention_output(mixed, w.self_attn.o_proj)
            m.norm(attended, w.post_attention_layernorm, add_to=x)
            fed = m.mlp(m.norm(x, w.pre_feedforward_layernorm), w.mlp)
            m.norm(fed, w.post_feedforward_layernorm, add_to=x)
        m.logits(m.norm(x, model.norm), head, model.embed_tokens, self.final_logit_softcapping)

    def local_layers(self) -> list[bool]:
        return self.sliding_layers(
            self.layer_types, default=lambda layer: (layer + 1) % self.sliding_window_pattern != 0
        )

    def windows(self) -> list[int | None]:
        return [self.sliding_window if slides else None for slides in self.local_layers()]

    @property
    def local_rotation(self) -> RopeSettings:
        scaling = self.rope_local_scaling or Unscaled()
        return dataclasses.replace(self.rotation, theta=self.rope_local_base_freq, scaling=scaling)

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings  # Here it already counts the scaling's factor.

    @classmethod
    def respell(cls, config: Config) -> Config:
        return rename_activation(normalize_rope_by_type(config))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.local_rotation.check()
