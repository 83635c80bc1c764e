"""Which format each matrix is packed in."""

import os
from collections import Counter
from typing import TypeAlias

from tokenmill import _native
from tokenmill._native import Format
from tokenmill.checkpoint.tensors import Matrix
from tokenmill.models.ops import Attention, Embed, Linear, Logits, Op, Program

# Matrices that are packed together, and whether they are a gated pair.
Stack: TypeAlias = tuple[tuple[Matrix, ...], bool]

QUANTIZATIONS = {"int8": Format.INT8, "int4": Format.INT4}
_EXACT_DTYPES = {"float", "float32"}
_NARROW_DTYPES = {"half": Format.F16, "float16": Format.F16, "bfloat16": Format.BF16}


def stack_of(op: Embed | Linear | Logits) -> Stack:
    if isinstance(op, Linear):
        return op.parts, op.gated
    return (op.table if isinstance(op, Embed) else op.head,), False


class WeightPlan:
    """The packed form of every distinct stack in a program. Nothing is read yet."""

    def __init__(self, program: Program, dtype: str, quantization: str | None, target: str) -> None:
        self.specs: dict[Stack, _native.WeightSpec] = {}
        bytes_by_format: Counter[Format] = Counter()
        for index, op in enumerate(program.ops):
            if not isinstance(op, Embed | Linear | Logits) or stack_of(op) in self.specs:
                continue
            parts, gated = stack_of(op)
            format = (
                QUANTIZATIONS[quantization] if quantization else _plain_format(parts, dtype, target)
            )
            spec = _native.WeightSpec(
                [_source(part) for part in parts],
                gated,
                format,
                _first_sensitive_output(op, program.ops[index + 1 :]),
                isinstance(op, Linear),  # Balancing a token table makes the logits worse.
            )
            self.specs[parts, gated] = spec
            bytes_by_format[format] += spec.num_bytes
        self.num_bytes = bytes_by_format.total()
        self.format_name = bytes_by_format.most_common(1)[0][0].name.lower()


def _plain_format(parts: tuple[Matrix, ...], dtype: str, target: str) -> Format:
    stored = {Format[part.dtype] for part in parts}
    # Float sums are fp32 whatever the format, so a wider one than the file's would gain nothing.
    exact = stored.pop() if len(stored) == 1 else Format.F32
    if dtype in _EXACT_DTYPES or (exact is Format.F32 and dtype not in _NARROW_DTYPES):
        return exact
    # On x86 an int16 instruction does twice the work of an fp32 one. On NEON it does not.
    if target != "neon":
        return Format.INT16
    return _NARROW_DTYPES[dtype] if exact is Format.F32 else exact


def _first_sensitive_output(op: Embed | Linear | Logits, later: tuple[Op, ...]) -> int:
    """Where int4 gives way to 8 bits: token tables and attention's values lose the most."""
    if not isinstance(op, Linear):
        return 0
    for reader in later:
        if isinstance(reader, Linear):
            break
        if isinstance(reader, Attention) and reader.v.buffer == op.out.buffer:
            return reader.v.offset
    return op.out.width


def _source(matrix: Matrix) -> _native.Source:
    return _native.Source(
        matrix.name,
        os.fsencode(matrix.path),
        matrix.offset,
        Format[matrix.dtype],
        matrix.outputs,
        matrix.inputs,
        matrix.transposed,
    )
