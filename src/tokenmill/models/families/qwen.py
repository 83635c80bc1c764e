"""Qwen2, Qwen2.5, Qwen3 and Qwen3 with experts."""

from typing import Annotated

import msgspec

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Config, Count, Length, Width, activation_named
from tokenmill.models.experts import Mixture
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, decoder_config, take_narrow_experts
from tokenmill.models.llama import llama_pass
from tokenmill.models.module import Module


def _moe_settings(settings: Settings) -> Config:
    return take_narrow_experts(settings) | decoder_config(settings) | {"norm_topk_prob": True}


_QWEN3_NAMES = names.LLAMA | names.HEAD_NORMS | {"cls.output.weight": "score.weight"}
_MOE_NAMES = names.LLAMA | names.HEAD_NORMS | names.experts("mlp", "mlp.gate")


class _QwenSettings(Decoder, frozen=True, kw_only=True):
    vocab_size: Width = 151936
    intermediate_size: Width = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = 4096
    layer_types: tuple[str, ...] | None = None
    max_window_layers: Annotated[int, msgspec.Meta(ge=0)] = 28  # Layers before the window starts.

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        sliding = self.sliding_layers(
            self.layer_types, default=lambda layer: layer >= self.max_window_layers
        )
        return [window if slides else None for slides in sliding]


class Qwen2(_QwenSettings, frozen=True, kw_only=True):
    """Llama with a bias on queries, keys and values, but not on the output of attention."""

    architecture = "Qwen2ForCausalLM"
    model_type = "qwen2"
    gguf = (Architecture("qwen2", model_type, decoder_config, names.LLAMA),)

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        llama_pass(self, builder, root, max_model_len, qkv_bias=True)

    @classmethod
    def respell(cls, config: Config) -> Config:
        return super().respell(config) | {"attention_bias": False}  # transformers never reads it.


def _qwen3_pass(config: Decoder, builder: Builder, root: Module, max_model_len: int) -> None:
    m, model = Blocks(builder, config), root.first_of(("model", ""))
    rope, windows = config.rotation.rope(max_model_len), config.windows()

    x = m.embed(model.embed_tokens)
    for layer, w in model.layers.numbered(config.num_hidden_layers):
        q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
        m.norm_heads(q, w.self_attn.q_norm)
        m.norm_heads(k, w.self_attn.k_norm)
        mixed = m.attention(q, k, v, rope, windows[layer])
        m.attention_output(mixed, w.self_attn.o_proj, add_to=x)
        normed = m.norm(x, w.post_attention_layernorm)
        if mixture := config.mixture_in(layer):
            mixture.record(builder, normed, w.mlp, add_to=x)
        else:
            m.mlp(normed, w.mlp, add_to=x)
    m.logits(m.norm(x, model.norm), root.lm_head, model.embed_tokens)


class Qwen3(_QwenSettings, frozen=True, kw_only=True):
    """Llama with an RMS norm on each query and key head."""

    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"
    gguf = (Architecture("qwen3", model_type, decoder_config, _QWEN3_NAMES),)

    head_dim: Width | None = 128

    record = _qwen3_pass


class Qwen3Moe(_QwenSettings, frozen=True, kw_only=True):
    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"
    gguf = (Architecture("qwen3moe", model_type, _moe_settings, _MOE_NAMES),)

    hidden_size: Width = 2048
    intermediate_size: Width = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = ()

    record = _qwen3_pass

    def mixture_in(self, layer: int) -> Mixture | None:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return None
        return Mixture(
            self.num_local_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            activation_named(self.hidden_act),
            normalize=self.norm_topk_prob,
        )

    def windows(self) -> list[int | None]:
        return [self.sliding_window if self.use_sliding_window else None] * self.num_hidden_layers
