"""Joins a drafting head's ops to its model's. A step takes one of three routes through them."""

from dataclasses import replace
from typing import NamedTuple

from tokenmill.engine.step import HeadFacts
from tokenmill.models import ops
from tokenmill.models.builder import operands_of
from tokenmill.models.ops import Op, Program
from tokenmill.runner.formats import WeightPlan

USUAL, SKIMMING, DRAFTING = range(3)

_OVERHEAD = 1.2  # Small matrices reach less of the memory's bandwidth.


class Joined(NamedTuple):
    ops: list[Op]  # The model's own come first, unchanged.
    buffer_widths: list[int]
    routes: list[list[int]]  # None without a head.


def join_head(program: Program) -> Joined:
    """To cover a prompt, the model must finish its last layer for rows that nobody draws from.

    Skimming spares that: the head then takes the states from before that layer.
    """
    joined = Joined(list(program.ops), list(program.buffer_widths), [])
    if (head := program.draft_head) is None:
        return joined
    logits = program.ops[-1]
    assert isinstance(logits, ops.Logits)
    *own, last = range(len(program.ops))
    select = next(index for index in own if isinstance(program.ops[index], ops.SelectRows))
    before, after = own[:select], own[select + 1 :]
    cover = _append(joined, head.cover) if head.cover else []
    for index in cover:
        if isinstance(op := joined.ops[index], ops.ReadHidden):
            norm = program.ops[-2]
            assert isinstance(norm, ops.Norm) and norm.out == logits.x
            joined.ops[index] = ops.Elementwise(norm.x, op.out)
    end = [len(joined.ops), last]
    joined.ops.append(ops.KeepHidden(logits.x))
    skimming = [*before, *cover, select, *after, *end]
    usual = [*before, *after, *cover, select, *end] if cover else skimming
    joined.routes.extend([usual, skimming, _append(joined, head.draft)])
    return joined


def _append(joined: Joined, program: Program) -> list[int]:
    """With buffers of its own. Returns where its ops are."""
    first, offset = len(joined.ops), len(joined.buffer_widths)
    for op in program.ops:
        moved = {name: replace(x, buffer=x.buffer + offset) for name, x in operands_of(op).items()}
        joined.ops.append(replace(op, **moved))  # type: ignore[arg-type]
    joined.buffer_widths.extend(program.buffer_widths)
    return list(range(first, len(joined.ops)))


def head_facts(plan: WeightPlan, state_bytes: int, digest: str) -> HeadFacts:
    """Costs follow from bytes, since one stream is bound by the memory."""
    head, logits = plan.program.draft_head, plan.program.ops[-1]
    assert head is not None and isinstance(logits, ops.Logits)
    narrowed = plan.bytes_read(op for op in head.draft.ops if isinstance(op, ops.DraftLogits))
    experts = plan.bytes_read(op for op in plan.program.ops if isinstance(op, ops.Experts))
    parts = (part for stack in plan.packings for part in stack.parts)
    num_weights = sum(part.count * part.outputs * part.inputs for part in parts)
    return HeadFacts(
        hidden_bytes=4 * logits.x.width,
        has_layer=head.cover is not None,
        cost=_OVERHEAD * (plan.bytes_read(head.draft.ops) - narrowed) / plan.step_bytes,
        vocabulary_cost=_OVERHEAD * narrowed / plan.step_bytes,
        row_cost=(experts + state_bytes) / plan.step_bytes,
        weights_per_byte=num_weights / plan.num_bytes,
        digest=digest,
    )
