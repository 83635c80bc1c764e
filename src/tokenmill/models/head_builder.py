"""Records the programs of a drafting head, which reads its target model's weights and cache."""

import dataclasses
from typing import Protocol, runtime_checkable

import numpy as np

from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.models import ops
from tokenmill.models.builder import Builder, columns
from tokenmill.models.module import Module
from tokenmill.models.ops import Columns, DraftHead, Program, Rope

_LANES = 16


@runtime_checkable
class HasDraftHead(Protocol):
    """A family whose checkpoints may hold a head."""

    def record_draft_head(
        self, model: Program, root: Module, max_model_len: int
    ) -> DraftHead | None:
        """None if this checkpoint has none."""


class HeadBuilder(Builder):
    def __init__(self, target: Program) -> None:
        super().__init__()
        table, logits = target.ops[0], target.ops[-1]
        assert isinstance(table, ops.Embed) and isinstance(logits, ops.Logits)
        self.target_table, self.target_logits = table, logits
        self._target = target
        self._own_layer = sum(isinstance(op, ops.CacheKv | ops.CacheLatent) for op in target.ops)

    def read_hidden(self, width: int | None = None) -> Columns:
        out = self._new(width or self.target_logits.x.width)
        self._ops.append(ops.ReadHidden(out))
        return out

    def keep_hidden(self, x: Columns) -> None:
        """What the next guess starts from."""
        self._ops.append(ops.KeepHidden(x))

    def embed_like_target(self) -> Columns:
        """The rows of a picture get its encoding, as they do in the target."""
        out = self.embed(self.target_table.table, self.target_table.scale)
        if isinstance(overlay := self._target.ops[1], ops.Overlay):
            self._ops.append(dataclasses.replace(overlay, out=out))
        return out

    def previous(self, x: Columns) -> Columns:
        """x of the position before. It gives the target one more recurrent state to keep."""
        return self.convolve(x, np.tile(np.array([1, 0], np.float32), (x.width, 1)))

    def joined(self, *widths: int) -> tuple[Columns, list[Columns]]:
        """A new value, and its parts to be filled."""
        if any(width % _LANES for width in widths):
            raise ValueError(f"a drafting head needs widths that are multiples of {_LANES}")
        whole = self._new(sum(widths))
        return whole, columns(whole, *widths)

    def copy(self, x: Columns, out: Columns) -> None:
        self._ops.append(ops.Elementwise(x, out))

    def norm_into(self, x: Columns, out: Columns, weight: Vector, eps: float) -> None:
        self._ops.append(ops.Norm(x, out, weight, eps))

    def cache(self, k: Columns, v: Columns, head_size: int, rope: Rope) -> None:
        """Adds the head's own layer to the cache, and writes to it."""
        self._ops += [ops.Rotate(k, None, head_size, rope), ops.CacheKv(k, v, head_size)]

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
        """Over the layer that `cache` added. No state precedes position 0, so that is not seen."""
        assert rope is not None and window is None and distance_bias is None
        out, layer = self._new(q.width), self._own_layer
        self._ops += [
            ops.Rotate(q, k, head_size, rope),
            ops.CacheKv(k, v, head_size, layer),
            ops.Attention(q, out, layer, scale, None, soft_cap, sinks, first=1),
        ]
        return out

    def attend(
        self, q: Columns, layer: int, head_size: int, scale: float, rope: Rope, window: int | None
    ) -> Columns:
        """Over one of the target's layers, through a window no wider than the target's own."""
        out = self._new(q.width)
        self._ops += [ops.Rotate(q, None, head_size, rope)]
        self._ops += [ops.Attention(q, out, layer, scale, window)]
        return out

    def draft_logits(self, x: Columns, head: Matrix, scale: float = 1.0) -> None:
        self._ops.append(ops.DraftLogits(x, head, scale))

    def centroid_logits(
        self, x: Columns, scores: Columns, head: Matrix, tokens: Vector, top_k: int
    ) -> None:
        self._ops.append(ops.CentroidLogits(x, scores, head, tokens, top_k))

    def finish(self) -> Program:
        return self._place(self._ops)
