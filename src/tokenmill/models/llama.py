"""Llama 2 and 3: the decoder that most other families vary, by overriding a default or a method."""

import math
from typing import Annotated, ClassVar

import msgspec

from tokenmill.checkpoint.tensors import Vector
from tokenmill.models.builder import Builder, columns
from tokenmill.models.definition import (
    Config,
    Count,
    Definition,
    Epsilon,
    Length,
    Width,
    activation_named,
    check_head_size,
    unsupported,
)
from tokenmill.models.module import Module, Projection
from tokenmill.models.ops import Columns, Rope
from tokenmill.models.rope import RopeSettings, Scaling, Theta, Unscaled, respell_rope


class Llama(Definition, frozen=True, kw_only=True):
    architecture = "LlamaForCausalLM"
    model_type = "llama"
    # Where checkpoints keep the decoder and the output layer.
    decoder_names: ClassVar[tuple[str, ...]] = ("model", "")
    head_names: ClassVar[tuple[str, ...]] = ("lm_head",)
    norms_heads: ClassVar[bool] = False  # An RMS norm on each query and key head.
    may_rotate_in_part: ClassVar[bool] = False

    vocab_size: Width = 32000
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Width | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    max_position_embeddings: Length = 2048
    original_max_position_embeddings: Length | None = None
    rope_theta: Theta = 10000.0
    rope_scaling: Scaling | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None

    def record(self, plan: Builder, root: Module, max_model_len: int) -> None:
        decoder = root.first_of(self.decoder_names)
        table = decoder.embed_tokens.matrix(self.vocab_size, self.hidden_size)
        ropes = {settings: settings.rope(max_model_len) for settings in self._all_rope_settings()}

        x = plan.embed(table, self.embedding_scale)
        for index, layer in decoder.layers.numbered(self.num_hidden_layers):
            settings = self.rope_settings(index)
            self.layer(plan, x, layer, ropes[settings] if settings else None, self.window(index))
        head = root.first_of(self.head_names).head(table, tied=self.tie_word_embeddings)
        plan.logits(self.norm(plan, x, decoder.norm), head, self.logit_soft_cap)

    def layer(
        self, plan: Builder, x: Columns, w: Module, rope: Rope | None, window: int | None
    ) -> None:
        normed = self.norm(plan, x, w.input_layernorm)
        self.attention(plan, normed, w.self_attn, rope, window, add_to=x)
        self.mlp(plan, self.norm(plan, x, w.post_attention_layernorm), w.mlp, add_to=x)

    def norm(self, plan: Builder, x: Columns, w: Module, add_to: Columns | None = None) -> Columns:
        return plan.rms_norm(x, self.norm_weight(w, x.width), self.rms_norm_eps, add_to)

    def attention(
        self,
        plan: Builder,
        x: Columns,
        w: Module,
        rope: Rope | None,
        window: int | None,
        add_to: Columns | None = None,
    ) -> Columns:
        q, k, v = columns(plan.linear(x, *self.qkv(w)), *self.qkv_widths)
        if self.norms_heads:
            plan.norm_heads(q, self.norm_weight(w.q_norm, self.head_size), self.rms_norm_eps)
            plan.norm_heads(k, self.norm_weight(w.k_norm, self.head_size), self.rms_norm_eps)
        scale, soft_cap = self.score_scale, self.score_soft_cap
        mixed = plan.attention(q, k, v, self.head_size, scale, rope, window, soft_cap)
        output = w.o_proj.projection(self.hidden_size, mixed.width, bias=self.attention_bias)
        return plan.linear(mixed, output, add_to=add_to)

    def mlp(self, plan: Builder, x: Columns, w: Module, add_to: Columns | None = None) -> Columns:
        activation = activation_named(self.hidden_act)
        hidden = plan.linear(x, *self.gate_and_up(w), activation=activation, gated=True)
        down = w.down_proj.projection(self.hidden_size, hidden.width, bias=self.mlp_bias)
        return plan.linear(hidden, down, add_to=add_to)

    def qkv(self, w: Module) -> list[Projection]:
        return [
            part.projection(width, self.hidden_size, bias=self.qkv_bias)
            for part, width in zip((w.q_proj, w.k_proj, w.v_proj), self.qkv_widths, strict=True)
        ]

    def gate_and_up(self, w: Module) -> list[Projection]:
        return [
            part.projection(self.intermediate_size, self.hidden_size, bias=self.mlp_bias)
            for part in (w.gate_proj, w.up_proj)
        ]

    def norm_weight(self, w: Module, width: int) -> Vector:
        return w.vector(width)

    def window(self, layer: int) -> int | None:
        return None

    def rope_settings(self, layer: int) -> RopeSettings | None:
        return self.rope_with(self.rope_theta, self.rope_scaling)

    def rope_with(self, theta: float, scaling: Scaling | None) -> RopeSettings:
        return RopeSettings(
            theta=theta,
            scaling=scaling or Unscaled(),
            columns=int(self.head_size * (self.partial_rotary_factor or 1)),
            max_position_embeddings=self.max_position_embeddings,
            original_max_position_embeddings=self.original_max_position_embeddings,
        )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        kv_width = (self.num_key_value_heads or self.num_attention_heads) * self.head_size
        return self.num_attention_heads * self.head_size, kv_width, kv_width

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def embedding_scale(self) -> float:
        return 1.0

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.head_size)

    @property
    def score_soft_cap(self) -> float | None:
        return None

    @property
    def logit_soft_cap(self) -> float | None:
        return None

    @property
    def max_positions(self) -> int:
        return self.rope_with(self.rope_theta, self.rope_scaling).max_positions

    @classmethod
    def respell(cls, config: Config) -> Config:
        return respell_rope(config)

    def __post_init__(self) -> None:
        check_head_size(self.head_size)
        activation_named(self.hidden_act)
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        query_width, kv_width, _ = self.qkv_widths
        if (sharing := query_width // kv_width) > 96:
            raise unsupported(f"a KV head shared by {sharing} query heads", "up to 96")
        if self.partial_rotary_factor not in (None, 1) and not self.may_rotate_in_part:
            raise unsupported(f"partial_rotary_factor {self.partial_rotary_factor}", "1")
        self._all_rope_settings()  # Making them checks them.

    def _all_rope_settings(self) -> set[RopeSettings]:
        return set(filter(None, map(self.rope_settings, range(self.num_hidden_layers))))
