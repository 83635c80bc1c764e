"""Hands a program to the native code: first its weights, to be packed, and then its ops."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from enum import Enum
from typing import TypeAlias

import msgspec
import numpy as np

from tokenmill import _native
from tokenmill.runner.formats import WeightPlan, stacks_of

Field: TypeAlias = float | str | list[float]
OpRecord: TypeAlias = tuple[str, dict[str, Field]]
Progress: TypeAlias = Callable[[int, int], None]  # The bytes that are packed, and their total.


def pack_weights(
    model: _native.Model, plan: WeightPlan, ops: list[OpRecord], on_progress: Progress | None
) -> str:
    """Returns a digest of every packed byte and of the ops, which hold all other weights."""
    digest, num_done = hashlib.sha256(msgspec.msgpack.encode(ops)), 0
    for stack, packing in plan.packings.items():
        digest.update(model.pack(packing).to_bytes(8))
        num_done += plan.sizes[stack]
        if on_progress is not None:
            on_progress(num_done, plan.num_bytes)
    return digest.hexdigest()


def op_records(plan: WeightPlan) -> list[OpRecord]:
    """Each op's class name and fields, as csrc/ops/record.h describes them."""
    numbers = {stack: number for number, stack in enumerate(plan.packings)}
    records = []
    for op in plan.program.ops:
        matrices = {name: numbers[stack] for name, stack in stacks_of(op).items()}
        wishes = {"pass_rows": getattr(op, "pass_rows", None)}
        records.append((type(op).__name__, dict(_flatten(vars(op) | matrices | wishes))))
    return records


def _flatten(values: dict[str, object], prefix: str = "") -> Iterator[tuple[str, Field]]:
    for name, value in values.items():
        if dataclasses.is_dataclass(value):
            yield from _flatten(vars(value), f"{prefix}{name}.")
        elif isinstance(value, Enum):
            yield prefix + name, value.name
        elif isinstance(value, np.ndarray):
            yield prefix + name, value.tolist()
        elif isinstance(value, int | float | np.number):
            yield prefix + name, float(value)
