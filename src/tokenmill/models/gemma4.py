"""Gemma 4, and the text model inside one that also reads images and sound."""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder, columns
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import (
    Config,
    Count,
    Index,
    Length,
    Positive,
    Width,
    activation_named,
    text_modules,
    text_settings,
)
from tokenmill.models.experts import Mixture
from tokenmill.models.gemma import rename_activation
from tokenmill.models.module import Module
from tokenmill.models.ops import Columns, Rope
from tokenmill.models.rope import Proportional, Scaling, Theta, normalize_rope_by_type

_PROPORTIONAL = Proportional(partial_rotary_factor=0.25)


class _Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Width | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Decoder, frozen=True, kw_only=True):
    """Full layers have wider heads. The last layers may read the keys and values of earlier ones.

    Those layers write no cache, so a prompt's rows skip them unless their logits are wanted.
    """

    architecture = "Gemma4ForCausalLM"
    model_type = "gemma4_text"

    vocab_size: Width = 262144
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Count = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Width | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    max_position_embeddings: Length = 131072
    sliding_window: Length = 512
    layer_types: tuple[str, ...] | None = None
    rope_theta: Theta = 1e6
    rope_scaling: Scaling | None = _PROPORTIONAL
    rope_local_base_freq: Theta = 1e4
    rope_local_scaling: Scaling | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Width = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None  # By layer. It outranks the two above.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Width = 262144
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0, le=4096, multiple_of=16)] = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Width | None = None

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, (model, head) = Blocks(builder, self), text_modules(root)
        ropes: dict[object, Rope] = {}
        sources: dict[bool, Columns] = {}  # The latest attention of each type that wrote a cache.

        x = m.embed(model.embed_tokens, math.sqrt(self.hidden_size))
        inputs = self._per_layer_inputs(builder, x, model)
        for (layer, w), local, settings in zip(
            model.layers.numbered(self.num_hidden_layers),
            self.local_layers(),
            self.layer_settings(),
            strict=True,
        ):
            m, rotation = Blocks(builder, settings), settings.rotation
            rope = ropes.setdefault(rotation, rotation.rope(max_model_len))
            normed = m.norm(x, w.input_layernorm)
            if layer < self.num_hidden_layers - self.num_kv_shared_layers:
                q, k, v = self._qkv(builder, m, settings, normed, w.self_attn, local)
                window = self.sliding_window if local else None
                mixed = sources[local] = m.attention(q, k, v, rope, window, scale=1.0)
            else:
                (q,) = m.project(normed, (w.self_attn.q_proj, settings.qkv_widths[0]))
                m.norm_heads(q, w.self_attn.q_norm)
                mixed = builder.shared_attention(q, sources[local], settings.head_size, rope)
            attended = m.attention_output(mixed, w.self_attn.o_proj)
            m.norm(attended, w.post_attention_layernorm, add_to=x)

            fed = m.mlp(m.norm(x, w.pre_feedforward_layernorm), w.mlp)
            if mixture := self.mixture_in(layer):
                fed = m.norm(fed, w.post_feedforward_layernorm_1)
                routed = self._experts(builder, m, mixture, x, w)
                m.norm(routed, w.post_feedforward_layernorm_2, add_to=fed)
            m.norm(fed, w.post_feedforward_layernorm, add_to=x)

            if inputs:
                own, activation = inputs[layer], activation_named(self.hidden_act)
                gate = w.per_layer_input_gate.projection(own.width, x.width)
                gated = builder.linear(x, gate, activation=activation)
                builder.multiply(gated, own)
                added = builder.linear(gated, w.per_layer_projection.projection(x.width, own.width))
                m.norm(added, w.post_per_layer_input_norm, add_to=x)
            builder.scale(x, float(w.vector(1, "layer_scalar")[0]))
        m.logits(m.norm(x, model.norm), head, model.embed_tokens, self.final_logit_softcapping)

    def _per_layer_inputs(self, builder: Builder, x: Columns, w: Module) -> list[Columns]:
        if not (size := self.hidden_size_per_layer_input):
            return []
        width = self.num_hidden_layers * size
        projection = w.per_layer_model_projection.projection(width, x.width)
        projected = builder.linear(x, projection, scale=x.width**-0.5)
        table = w.embed_tokens_per_layer.matrix(self.vocab_size_per_layer_input, width)
        inputs = builder.embed(table, math.sqrt(size / 2))
        weight = w.per_layer_projection_norm.vector(size) * np.float32(math.sqrt(0.5))
        builder.rms_norm(projected, weight, self.rms_norm_eps, add_to=inputs)
        return columns(inputs, *[size] * self.num_hidden_layers)

    def _qkv(
        self, builder: Builder, m: Blocks, settings: Decoder, x: Columns, w: Module, local: bool
    ) -> tuple[Columns, Columns, Columns]:
        q_width, kv_width, _ = settings.qkv_widths
        if self.attention_k_eq_v and not local:
            q, k = m.project(x, (w.q_proj, q_width), (w.k_proj, kv_width))
            v = k
        else:
            q, k, v = m.qkv(x, w)
        v = builder.rms_norm(v, np.ones(settings.head_size, np.float32), self.rms_norm_eps)
        m.norm_heads(q, w.q_norm)
        m.norm_heads(k, w.k_norm)
        return q, k, v

    def _experts(
        self, builder: Builder, m: Blocks, mixture: Mixture, x: Columns, w: Module
    ) -> Columns:
        weight = w.router.vector(x.width, "scale") * np.float32(x.width**-0.5)
        return mixture.record(
            builder,
            m.norm(x, w.pre_feedforward_layernorm_2),
            w,
            router=w.router.proj,
            router_input=builder.rms_norm(x, weight, self.rms_norm_eps),
            expert_scales=w.router.vector(mixture.num_experts, "per_expert_scale"),
        )

    def mixture_in(self, layer: int) -> Mixture | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        activation = activation_named(self.hidden_act)
        return Mixture(self.num_experts, self.top_k_experts, self.moe_intermediate_size, activation)

    def local_layers(self) -> list[bool]:
        """As in transformers, the last layer is a full one whatever the config says."""
        return [*self.sliding_layers(self.layer_types, lambda layer: layer % 6 != 5)[:-1], False]

    def layer_settings(self) -> list[Decoder]:
        """What differs between layers: the heads, the rotation and the MLP's width."""
        stated = {int(layer): heads for layer, heads in (self.per_layer_config or {}).items()}
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        full = _Heads(self.global_head_dim, kv_heads) if self.per_layer_config is None else _Heads()
        common = {name: getattr(self, name) for name in Decoder.__struct_fields__}
        layers = []
        for layer, local in enumerate(self.local_layers()):
            heads = stated.get(layer, _Heads() if local else full)
            own: Config = {key: size for key, size in msgspec.structs.asdict(heads).items() if size}
            if local:
                own["rope_theta"] = self.rope_local_base_freq
                own["rope_scaling"] = self.rope_local_scaling
            shares = layer >= self.num_hidden_layers - self.num_kv_shared_layers
            if shares and self.use_double_wide_mlp:
                own["intermediate_size"] = 2 * self.intermediate_size
            layers.append(Decoder(**common | own))
        return layers

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    @classmethod
    def respell(cls, config: Config) -> Config:
        config = rename_activation(normalize_rope_by_type(config))
        if config.get("hidden_size_per_layer_input", 0) is None:
            config["hidden_size_per_layer_input"] = 0
        return config

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = [
            (local, each.qkv_widths, each.head_size)
            for local, each in zip(self.local_layers(), self.layer_settings(), strict=True)
        ]
        first_shared = max(0, self.num_hidden_layers - self.num_kv_shared_layers)
        sources = {kind[0]: kind for kind in kinds[:first_shared]}
        if any(sources.get(kind[0]) != kind for kind in kinds[first_shared:]):
            raise ValueError("a layer that shares its keys has no earlier layer of its kind")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")


class Gemma4Unified(Gemma4, frozen=True, kw_only=True):
    architecture = "Gemma4UnifiedForCausalLM"
    model_type = "gemma4_unified_text"

    max_position_embeddings: Length = 262144
    sliding_window: Length = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Literal[0] = 0


class Gemma4WithVision(Gemma4, frozen=True, kw_only=True):
    architecture = "Gemma4ForConditionalGeneration"
    model_type = "gemma4"

    @classmethod
    def respell(cls, config: Config) -> Config:
        return super().respell(text_settings(config))


class Gemma4UnifiedWithVision(Gemma4Unified, frozen=True, kw_only=True):
    architecture = "Gemma4UnifiedForConditionalGeneration"
    model_type = "gemma4_unified"

    @classmethod
    def respell(cls, config: Config) -> Config:
        return super().respell(text_settings(config))
