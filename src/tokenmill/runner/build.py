"""Hands a program to the native code, op by op. Weights are read and packed on the way."""

from functools import cache
from typing import assert_never

from tokenmill import _native
from tokenmill.checkpoint.tensors import Vector
from tokenmill.models.ops import Attention, Columns, Embed, Linear, Logits, Norm, Program, Rope
from tokenmill.runner.formats import Stack, WeightPlan, stack_of


def build_model(program: Program, plan: WeightPlan, target: str, threads: int) -> _native.Model:
    model = _native.Model(target, threads, program.buffer_widths)

    @cache
    def weights(stack: Stack) -> int:
        return model.add_weights(plan.specs[stack])

    @cache
    def rope(rope: Rope) -> int:
        return model.add_rope(_native.Rope(rope.frequencies.tolist(), rope.magnitude))

    for op in program.ops:
        match op:
            case Embed():
                model.add_embed(_columns(op.out), weights(stack_of(op)), op.scale, op.by_position)
            case Norm():
                model.add_norm(
                    _columns(op.x),
                    _columns(op.out),
                    op.weight.tolist(),
                    _values(op.bias),
                    op.eps,
                    op.centered,
                    op.accumulate,
                )
            case Linear():
                model.add_linear(
                    _columns(op.x),
                    _columns(op.out),
                    weights(stack_of(op)),
                    _values(op.bias),
                    _native.Activation[op.activation.name],
                    op.accumulate,
                )
            case Attention():
                model.add_attention(
                    _columns(op.q),
                    _columns(op.k),
                    _columns(op.v),
                    _columns(op.out),
                    op.head_size,
                    op.scale,
                    None if op.rope is None else rope(op.rope),
                    op.window,
                    op.soft_cap,
                )
            case Logits():
                model.add_logits(_columns(op.x), weights(stack_of(op)), op.soft_cap)
            case _:
                assert_never(op)
    return model


def _columns(rows: Columns) -> _native.Columns:
    return _native.Columns(rows.buffer, rows.width, rows.offset)


def _values(vector: Vector | None) -> list[float] | None:
    return None if vector is None else vector.tolist()
