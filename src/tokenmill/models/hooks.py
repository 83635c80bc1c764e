"""Llama's pass as methods to override, for the subclasses that were written against version 0.1.

No family here overrides them. A new one writes its own `record` over `Blocks`.
"""

import dataclasses
import math
from functools import cache, partial
from typing import ClassVar

from tokenmill.checkpoint.tensors import Vector
from tokenmill.models.builder import Builder, columns
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import activation_named
from tokenmill.models.module import Module, Projection
from tokenmill.models.ops import Columns, Rope
from tokenmill.models.rope import RopeSettings, Scaling, Unscaled

_HOOKS = (
    *("layer", "norm", "attention", "mlp", "qkv", "gate_and_up", "norm_weight", "window"),
    *("rope_settings", "rope_with", "qkv_bias", "score_scale", "score_soft_cap", "logit_soft_cap"),
    *("norms_heads", "decoder_names", "head_names"),
)


class Hooks(Decoder, frozen=True, kw_only=True):
    decoder_names: ClassVar[tuple[str, ...]] = ("model", "")
    head_names: ClassVar[tuple[str, ...]] = ("lm_head",)
    norms_heads: ClassVar[bool] = False
    may_rotate_in_part: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.supports_partial_rope |= cls.may_rotate_in_part

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        model = root.first_of(self.decoder_names)
        table = model.embed_tokens.matrix(self.vocab_size, self.hidden_size)
        rope_of = cache(lambda settings: settings and settings.rope(max_model_len))

        x = builder.embed(table, self.embedding_scale)
        for index, w in model.layers.numbered(self.num_hidden_layers):
            self.layer(builder, x, w, rope_of(self.rope_settings(index)), self.window(index))
        head = partial(root.first_of(self.head_names).head, table, tied=self.tie_word_embeddings)
        builder.logits(self.norm(builder, x, model.norm), head, self.logit_soft_cap)

    def layer(
        self, plan: Builder, x: Columns, w: Module, rope: Rope | None, window: int | None
    ) -> None:
        self.attention(plan, self.norm(plan, x, w.input_layernorm), w.self_attn, rope, window, x)
        self.mlp(plan, self.norm(plan, x, w.post_attention_layernorm), w.mlp, x)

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
        size = self.head_size
        q, k, v = columns(plan.linear(x, *self.qkv(w)), *self.qkv_widths)
        if self.norms_heads:
            plan.norm_heads(q, self.norm_weight(w.q_norm, size), self.rms_norm_eps)
            plan.norm_heads(k, self.norm_weight(w.k_norm, size), self.rms_norm_eps)
        mixed = plan.attention(q, k, v, size, self.score_scale, rope, window, self.score_soft_cap)
        output = w.o_proj.projection(self.hidden_size, mixed.width, bias=self.attention_bias)
        return plan.linear(mixed, output, add_to=add_to)

    def mlp(self, plan: Builder, x: Columns, w: Module, add_to: Columns | None = None) -> Columns:
        activation = activation_named(self.hidden_act)
        hidden = plan.linear(x, *self.gate_and_up(w), activation=activation, gated=True)
        down = w.down_proj.projection(self.hidden_size, hidden.width, bias=self.mlp_bias)
        return plan.linear(hidden, down, add_to=add_to)

    def qkv(self, w: Module) -> list[Projection]:
        parts = zip((w.q_proj, w.k_proj, w.v_proj), self.qkv_widths, strict=True)
        return [part.projection(size, self.hidden_size, bias=self.qkv_bias) for part, size in parts]

    def gate_and_up(self, w: Module) -> list[Projection]:
        shape = self.intermediate_size, self.hidden_size
        return [part.projection(*shape, bias=self.mlp_bias) for part in (w.gate_proj, w.up_proj)]

    def norm_weight(self, w: Module, width: int) -> Vector:
        return w.vector(width)

    def window(self, layer: int) -> int | None:
        return self.windows()[layer]

    def rope_settings(self, layer: int) -> RopeSettings | None:
        return self.rope_with(self.rope_theta, self.rope_scaling)

    def rope_with(self, theta: float, scaling: Scaling | None) -> RopeSettings:
        return dataclasses.replace(self.rotation, theta=theta, scaling=scaling or Unscaled())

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


def overridden_hooks(family: type) -> list[str]:
    usual = vars(Hooks)
    return [name for name in _HOOKS if getattr(family, name, usual[name]) is not usual[name]]
