"""Matches an adapter's changes to the matrices that a program packed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tokenmill.checkpoint.adapter import Change, place_of
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.models.ops import DeltaRule, Linear
from tokenmill.runner.formats import WeightPlan, stacks_of

# By the number of a packed matrix: each part's first output, down and up.
PackedChanges: TypeAlias = dict[int, list[tuple[int, Vector, Vector]]]


_POOLER = "pooler.dense"  # BERT's, which only a classifier runs. PEFT adapts it by default.


class Site(NamedTuple):
    """Where some rows of a checkpoint's matrix were packed."""

    number: int
    first_output: int
    part: Matrix


def sites_of(plan: WeightPlan) -> dict[str, list[Site]]:
    """Of every matrix that an adapter may change, by `place_of` it. An unused one has none."""
    numbers = {stack: number for number, stack in enumerate(plan.packings)}
    # Such a file has these matrices in another order than the adapter.
    is_tiled = any(isinstance(op, DeltaRule) and op.tiled for op in plan.program.ops)
    sites: dict[str, list[Site]] = defaultdict(list, {_POOLER: []})
    for op in plan.program.ops:
        first = 0
        for part in op.parts if isinstance(op, Linear) else ():
            place = place_of(part.name.partition("[")[0].removesuffix(".weight"))
            if place[:1].isdigit() and not (is_tiled and ".linear_attn." in place):
                sites[place].append(Site(numbers[stacks_of(op)["parts"]], first, part))
            elif place.endswith(_POOLER):
                sites.pop(_POOLER, None)
            first += part.outputs
    return dict(sites)


def match_changes(changes: Mapping[str, Change], sites: Mapping[str, list[Site]]) -> PackedChanges:
    """Raises ValueError for a change that fits nowhere."""
    packed: PackedChanges = defaultdict(list)
    for place, (down, up) in changes.items():
        if place not in sites:
            raise ValueError(
                f"it changes {quoted(place)}, and only the projections of this model's layers can "
                "change: not its embeddings, its head or its experts"
            )
        if not sites[place]:
            continue
        shape = [sum(site.part.outputs for site in sites[place]), sites[place][0].part.inputs]
        if [len(up), down.shape[1]] != shape:
            raise ValueError(
                f"it is for another model, whose {quoted(place)} is {[len(up), down.shape[1]]} "
                f"where this one's is {shape}"
            )
        for number, first, part in sites[place]:
            packed[number].append((first, down, up[part.first_row :][: part.outputs]))
    return dict(packed)
