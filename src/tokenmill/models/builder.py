"""The recorder that model definitions write to. It turns their calls into an `ops.Program`."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import accumulate

import numpy as np

from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.models import ops
from tokenmill.models.module import ExpertWeights, Projection
from tokenmill.models.ops import Activation, Clamp, Columns, Op, Program, Rope, Routing

_CHANNELS_PER_PIECE = 512
_MOST_HEADS_OVER_LATENT = 96  # In one op.


class AttentionScope(Enum):
    """How the attention of a pooling model works. Only the first takes a text in chunks."""

    CACHED = 0
    BACKWARD = 1
    BOTH_WAYS = 2  # A window then has half its width on each side.


@dataclasses.dataclass(frozen=True)
class SpanLayout:
    """What a tower asks of its language model's pass."""

    width: int  # Of a row of an encoding. Its first columns replace a token's embedding.
    both_ways: int = 0  # As in `ops.Attention`.
    only_in_windows: bool = False  # Layers that see the whole context stay causal.


class Builder:
    """Each call records ops and returns their result: a new value, or `add_to` with it added."""

    def __init__(
        self,
        scope: AttentionScope | None = None,
        max_model_len: int = 0,
        spans: SpanLayout | None = None,
    ) -> None:
        """With a `scope` it records a pooling model, whose head follows the family's ops."""
        self._scope, self._max_model_len = scope, max_model_len
        self.spans = spans  # None if it reads only text.
        self._has_cache = scope in (None, AttentionScope.CACHED)
        self._output_layer: tuple[Callable[[], Matrix], float] | None = None
        self.last_hidden = Columns(-1, 0)
        self._ops: list[Op] = []
        self._widths: list[int] = []  # Of each value. Values share buffers only in `finish`.
        self._num_kv_layers = 0

    def embed(self, table: Matrix, scale: float = 1.0, span_token: int | None = None) -> Columns:
        out = self._new(table.inputs)
        is_first = not self._ops
        self._ops.append(
            ops.Embed(out, table, scale, span_token=span_token if self.spans else None)
        )
        if self.spans and is_first:
            self._ops.append(ops.Overlay(out, self.spans.width))
        return out

    def add_deepstack(self, x: Columns, layer: int) -> None:
        """Adds to the rows of spans the part of their encoding, if any, that follows this layer."""
        offset = (layer + 1) * x.width
        if self.spans and offset < self.spans.width:
            self._ops.append(ops.Overlay(x, self.spans.width, offset, accumulate=True))

    def add_positions(self, x: Columns, table: Matrix, padding: int | None = None) -> None:
        self._ops.append(ops.Embed(x, table, by_position=True, padding=padding))

    def add_token_types(self, x: Columns, table: Matrix) -> None:
        self._ops.append(ops.Embed(x, table, by_type=True))

    def rms_norm(
        self, x: Columns, weight: Vector, eps: float, add_to: Columns | None = None
    ) -> Columns:
        out = add_to or self._new(x.width)
        self._ops.append(ops.Norm(x, out, weight, eps, accumulate=add_to is not None))
        return out

    def norm_heads(self, x: Columns, weight: Vector, eps: float) -> None:
        """An RMS norm of each head, in place."""
        self._ops.append(ops.Norm(x, x, weight, eps))

    def layer_norm(
        self,
        x: Columns,
        weight: Vector,
        bias: Vector | None,
        eps: float,
        add_to: Columns | None = None,
    ) -> Columns:
        out, accumulate = add_to or self._new(x.width), add_to is not None
        self._ops.append(ops.Norm(x, out, weight, eps, bias, centered=True, accumulate=accumulate))
        return out

    def linear(
        self,
        x: Columns,
        *parts: Projection,
        activation: Activation = Activation.NONE,
        gated: bool = False,
        add_to: Columns | None = None,
        scale: float = 1.0,
        exact: bool = False,
    ) -> Columns:
        """The parts side by side or, if `gated`, activation(first) * second."""
        matrices = tuple(part.matrix for part in parts)
        width = matrices[0].outputs if gated else sum(matrix.outputs for matrix in matrices)
        out = add_to or self._new(width)
        biases = [part.bias for part in parts if part.bias is not None]
        assert len(biases) in (0, len(parts))
        bias = np.concatenate(biases) if biases else None
        accumulate = add_to is not None
        if activation is Activation.GELU and self._scope is AttentionScope.BOTH_WAYS:
            activation = Activation.GELU_POLYNOMIAL  # In a narrow encoder, its time shows.
        self._ops.append(
            ops.Linear(
                x, out, matrices, bias, activation, gated, accumulate, scale=scale, exact=exact
            )
        )
        return out

    def head_linear(self, x: Columns, parts: tuple[Matrix, ...]) -> Columns:
        out = self._new(sum(part.count * part.outputs for part in parts))
        self._ops.append(ops.HeadLinear(x, out, parts))
        return out

    def experts(
        self,
        x: Columns,
        logits: Columns,
        routing: Routing,
        weights: ExpertWeights,
        activation: Activation,
        clamp: Clamp | None = None,
        shared: Columns | None = None,
        add_to: Columns | None = None,
        gated: bool = True,
    ) -> Columns:
        out, accumulate = add_to or self._new(x.width), add_to is not None
        op = ops.Experts(x, out, logits, routing, *weights, activation, clamp, shared, accumulate)
        self._ops.append(dataclasses.replace(op, gated=gated))
        return out

    def multiply(self, x: Columns, gate: Columns, activation: Activation = Activation.NONE) -> None:
        """x *= activation(gate)."""
        self._ops.append(ops.Elementwise(gate, x, activation, multiply=True))

    def scale(self, x: Columns, factor: float) -> None:
        """x *= factor."""
        self._ops.append(ops.Elementwise(x, x, scale=factor))

    def attention(
        self,
        q: Columns,
        k: Columns,
        v: Columns,
        head_size: int,
        scale: float,
        rope: Rope | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Vector | None = None,
        distance_bias: Vector | None = None,
    ) -> Columns:
        out = self._new(q.width)
        if rope is not None:
            self._ops.append(ops.Rotate(q, k, head_size, rope))
        if not self._has_cache:
            if sinks is not None:
                self._require_cache("sinks")
            length, sees_ahead = self._max_model_len, self._scope is AttentionScope.BOTH_WAYS
            before = length if window is None else window // 2 if sees_ahead else window - 1
            after = before * sees_ahead
            self._ops.append(
                ops.TextAttention(
                    q, k, v, out, head_size, scale, before, after, length, soft_cap, distance_bias
                )
            )
            return out
        assert distance_bias is None
        self._ops.append(ops.CacheKv(k, v, head_size))
        op = ops.Attention(q, out, self._num_kv_layers, scale, window, soft_cap, sinks)
        if self.spans and (window or not self.spans.only_in_windows):
            op = dataclasses.replace(op, both_ways=self.spans.both_ways)
        self._ops.append(op)
        self._num_kv_layers += 1
        return out

    def cross_attention(
        self, q: Columns, head_size: int, scale: float, layer: int, num_positions: int
    ) -> Columns:
        """Over what a tower's `output_kv` wrote for this layer."""
        out, heads = self._new(q.width), q.width // head_size
        self._ops.append(ops.CrossAttention(q, out, head_size, scale, layer * heads, num_positions))
        return out

    def alignment(self, source: Columns, heads: Sequence[int]) -> None:
        """Draws may ask for these heads' weights in the `cross_attention` that gave `source`."""
        op = self._ops[-1]
        assert isinstance(op, ops.CrossAttention) and op.out == source
        shape = op.head_size, op.scale, op.first_head, op.span_positions
        self._ops.append(ops.Alignment(op.q, np.array(heads, np.float32), *shape))

    def shared_attention(self, q: Columns, source: Columns, head_size: int, rope: Rope) -> Columns:
        """New queries over the keys and values of the `attention` that returned `source`."""
        self._require_cache("shared keys")
        earlier = next(op for op in self._ops if isinstance(op, ops.Attention) and op.out == source)
        out = self._new(q.width)
        self._ops.append(ops.Rotate(q, None, head_size, rope))
        self._ops.append(dataclasses.replace(earlier, q=q, out=out))
        return out

    def latent_attention(
        self,
        q: Columns,
        q_rotated: Columns,
        latent: Columns,
        k_rotated: Columns,
        scale: float,
        rope: Rope,
    ) -> Columns:
        """Every head has `latent` and `k_rotated` for its keys, and `latent` for its values."""
        self._require_cache("latent attention")
        out, heads, most = self._new(q.width), q.width // latent.width, _MOST_HEADS_OVER_LATENT
        self._ops.append(ops.Rotate(q_rotated, k_rotated, k_rotated.width, rope))
        self._ops.append(ops.CacheLatent(latent, k_rotated))
        counts = [min(most, heads - first) for first in range(0, heads, most)]
        parts = (columns(x, *(n * x.width // heads for n in counts)) for x in (q, out, q_rotated))
        for plain, mixed, rotated in zip(*parts, strict=True):
            layer = self._num_kv_layers
            self._ops.append(ops.Attention(plain, mixed, layer, scale, q_rotated=rotated))
        self._num_kv_layers += 1
        return out

    def convolve(
        self, x: Columns, taps: Vector, bias: Vector | None = None, silu: bool = False
    ) -> Columns:
        """`taps` is [columns, taps], as checkpoints have it."""
        self._require_cache("a recurrent state")
        out, channels = self._new(x.width), math.gcd(x.width, _CHANNELS_PER_PIECE)
        state = ops.StateShape(x.width // channels, channels * (taps.shape[1] - 1))
        self._ops.append(ops.Convolve(x, out, taps.T.ravel(), state, bias, silu))
        return out

    def delta_rule(
        self,
        qkv: Columns,
        gates: Columns,
        rates: Vector,
        step_bias: Vector,
        key_size: int,
        value_size: int,
        gate_run: int,
        tiled: bool,
    ) -> Columns:
        out, state = (
            self._new(len(rates) * value_size),
            ops.StateShape(len(rates), key_size * value_size),
        )
        self._ops.append(
            ops.DeltaRule(qkv, gates, out, rates, step_bias, key_size, gate_run, tiled, state)
        )
        return out

    def selective_scan(
        self,
        xbc: Columns,
        steps: Columns,
        rates: Vector,
        step_bias: Vector,
        skips: Vector,
        state_size: int,
        head_size: int,
    ) -> Columns:
        out = self._new(steps.width * head_size)
        state = ops.StateShape(steps.width, state_size * head_size)
        self._ops.append(
            ops.SelectiveScan(xbc, steps, out, rates, step_bias, skips, state_size, state)
        )
        return out

    def logits(
        self,
        x: Columns,
        head: Matrix | Callable[[], Matrix],
        soft_cap: float | None = None,
        scale: float = 1.0,
    ) -> None:
        """A pooling model stops before them. Its checkpoint may have no `head` to find."""
        find = head if callable(head) else lambda: head
        if self._scope is None:
            self._ops.append(ops.Logits(x, find(), soft_cap, scale))
        else:
            self.end_with(x)
            self._output_layer = None if soft_cap else (find, scale)

    def end_with(self, x: Columns) -> None:
        """The hidden states that a pooling model's head starts from."""
        self.last_hidden = x

    def pool(self, x: Columns, maximum: bool) -> None:
        self._ops.append(ops.PoolRows(x, maximum))

    def logits_of(self, x: Columns, tokens: Sequence[int]) -> Columns:
        """What `logits` would have given these tokens."""
        if self._output_layer is None:
            raise ValueError("scores from the logits of tokens are not supported in this family")
        find, scale = self._output_layer
        rows = (Projection(find().rows(token, 1)) for token in tokens)
        return self.linear(x, *rows, scale=scale, exact=True)

    def vectors(self, x: Columns) -> None:
        self._ops.append(ops.Vectors(x))

    def finish(self) -> Program:
        # Once positions no longer meet, a row matters only if somebody draws from it.
        last_write = max(i for i, op in enumerate(self._ops) if isinstance(op, ops.Mixing))
        self._ops.insert(last_write + 1, ops.SelectRows())
        return self._place(self._ops)

    def _place(self, recorded: list[Op]) -> Program:
        """Gives each value a buffer of its width that no live value holds."""
        operands = [operands_of(op) for op in recorded]
        last_use = {x.buffer: i for i, named in enumerate(operands) for x in named.values()}
        buffer_widths: list[int] = []
        free: defaultdict[int, list[int]] = defaultdict(list)  # By width.
        held: dict[int, int] = {}  # By value.

        def place(x: Columns) -> Columns:
            if x.buffer not in held:
                width = self._widths[x.buffer]
                if not free[width]:
                    free[width].append(len(buffer_widths))
                    buffer_widths.append(width)
                held[x.buffer] = free[width].pop()
            return Columns(held[x.buffer], x.width, x.offset)

        placed = []
        for index, (op, named) in enumerate(zip(recorded, operands, strict=True)):
            placed.append(_replaced(op, **{name: place(x) for name, x in named.items()}))
            # Only now, so that an op never writes over its own input.
            for value in [value for value in held if last_use[value] == index]:
                free[self._widths[value]].append(held.pop(value))
        return Program(tuple(placed), tuple(buffer_widths))

    def _require_cache(self, feature: str) -> None:
        if not self._has_cache:
            raise ValueError(f"a model with {feature} can only pool its last token")

    def _new(self, width: int) -> Columns:
        self._widths.append(width)
        return Columns(len(self._widths) - 1, width)


def columns(x: Columns, *widths: int) -> list[Columns]:
    """`x`, cut into adjacent runs of columns."""
    assert sum(widths) == x.width
    offsets = accumulate(widths, initial=x.offset)
    return [
        Columns(x.buffer, width, offset) for width, offset in zip(widths, offsets, strict=False)
    ]


def operands_of(op: Op) -> dict[str, Columns]:
    return {name: value for name, value in vars(op).items() if isinstance(value, Columns)}


def _replaced(op: Op, **changes: object) -> Op:
    return dataclasses.replace(op, **changes)  # type: ignore[arg-type]
