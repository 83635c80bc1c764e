"""The steps that forward passes share. Each finds its tensors, checks them and records its ops."""

import math
from functools import partial

import numpy as np

from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.models.builder import Builder, columns
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import activation_named
from tokenmill.models.module import Module, Projection
from tokenmill.models.ops import Columns, Rope


class Blocks:
    """In each method, `x` is the input and `w` is the module that holds the weights.

    A result is a new value or, with `add_to`, that value with the result added to it.
    """

    def __init__(self, builder: Builder, config: Decoder, *, norms_add_one: bool = False) -> None:
        self._builder = builder
        self._config = config
        self._norms_add_one = norms_add_one  # Gemma multiplies by 1 + weight.

    def embed(self, w: Module, scale: float = 1.0) -> Columns:
        return self._builder.embed(self._table(w), scale)

    def norm(self, x: Columns, w: Module, add_to: Columns | None = None) -> Columns:
        weight = self._norm_weight(w, x.width)
        return self._builder.rms_norm(x, weight, self._config.rms_norm_eps, add_to)

    def norm_heads(self, x: Columns, w: Module) -> None:
        """An RMS norm of each head, in place."""
        weight = self._norm_weight(w, self._config.head_size)
        self._builder.norm_heads(x, weight, self._config.rms_norm_eps)

    def qkv(self, x: Columns, w: Module, bias: bool = False) -> list[Columns]:
        """Queries, keys and values, from q_proj, k_proj and v_proj in one matmul."""
        parts = zip((w.q_proj, w.k_proj, w.v_proj), self._config.qkv_widths, strict=True)
        return self.project(x, *parts, bias=bias)

    def project(self, x: Columns, *parts: tuple[Module, int], bias: bool = False) -> list[Columns]:
        """Some of attention's projections, each given with its width, in one matmul."""
        bias = bias or self._config.attention_bias
        projections = [w.projection(width, x.width, bias=bias) for w, width in parts]
        return columns(self._builder.linear(x, *projections), *(width for _, width in parts))

    def fused_qkv(self, x: Columns, w: Module) -> list[Columns]:
        """Queries, keys and values, from one matrix that stacks the three."""
        widths = self._config.qkv_widths
        parts = w.projection(sum(widths), x.width).split(*widths)
        return columns(self._builder.linear(x, *parts), *widths)

    def attention(
        self,
        q: Columns,
        k: Columns,
        v: Columns,
        rope: Rope | None,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Vector | None = None,
    ) -> Columns:
        head_size = self._config.head_size
        scale = scale or 1 / math.sqrt(head_size)
        return self._builder.attention(q, k, v, head_size, scale, rope, window, soft_cap, sinks)

    def attention_output(
        self, x: Columns, w: Module, add_to: Columns | None = None, scale: float = 1.0
    ) -> Columns:
        output = w.projection(self._config.hidden_size, x.width, bias=self._config.attention_bias)
        return self._builder.linear(x, output, add_to=add_to, scale=scale)

    def mlp(
        self, x: Columns, w: Module, add_to: Columns | None = None, scale: float = 1.0
    ) -> Columns:
        """down_proj(activation(gate_proj(x)) * up_proj(x))."""
        return self.mlp_of(x, w.gate_proj, w.up_proj, w.down_proj, add_to, scale)

    def mlp_of(
        self,
        x: Columns,
        gate: Module,
        up: Module,
        down: Module,
        add_to: Columns | None = None,
        scale: float = 1.0,
    ) -> Columns:
        """The same, for a family that has other names for the three."""
        gate_and_up = [
            part.projection(self._config.mlp_width, x.width, bias=self._config.mlp_bias)
            for part in (gate, up)
        ]
        return self._gated_mlp(x, gate_and_up, down, add_to, scale)

    def fused_mlp(
        self, x: Columns, gate_up: Module, down: Module, add_to: Columns, scale: float = 1.0
    ) -> Columns:
        """The same, where one matrix stacks the gate and the up projection."""
        width = self._config.mlp_width
        gate_and_up = gate_up.projection(2 * width, x.width).split(width, width)
        return self._gated_mlp(x, gate_and_up, down, add_to, scale)

    def logits(
        self,
        x: Columns,
        w: Module,
        embedding: Module,
        soft_cap: float | None = None,
        scale: float = 1.0,
    ) -> None:
        head = partial(w.head, self._table(embedding), tied=self._config.tie_word_embeddings)
        self._builder.logits(x, head, soft_cap, scale=scale)

    def _gated_mlp(
        self,
        x: Columns,
        gate_and_up: list[Projection],
        down: Module,
        add_to: Columns | None,
        scale: float,
    ) -> Columns:
        activation = activation_named(self._config.hidden_act)
        hidden = self._builder.linear(x, *gate_and_up, activation=activation, gated=True)
        output = down.projection(x.width, hidden.width, bias=self._config.mlp_bias)
        return self._builder.linear(hidden, output, add_to=add_to, scale=scale)

    def _table(self, w: Module) -> Matrix:
        return w.matrix(self._config.vocab_size, self._config.hidden_size)

    def _norm_weight(self, w: Module, width: int) -> Vector:
        return w.vector(width) + np.float32(1) if self._norms_add_one else w.vector(width)
