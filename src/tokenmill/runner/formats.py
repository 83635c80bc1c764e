"""Which format each matrix is packed in. The formats are named in csrc/weights/formats.h."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from tokenmill import _native
from tokenmill.checkpoint.tensors import FLOAT_TYPES, Matrix
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.ops import Activation, CacheKv, Linear, Op, Program

# Matrices that are packed together, and whether they are a gated pair.
Stack: TypeAlias = tuple[tuple[Matrix, ...], bool]

_EXACT_DTYPES = {"float", "float32"}
_NARROW_DTYPES = {"half": "F16", "float16": "F16", "bfloat16": "BF16"}


@dataclass(frozen=True)
class Packing:
    """How one stack is packed. The native code reads this by attribute name."""

    parts: tuple[Matrix, ...]
    gated: bool
    bands: list[tuple[int, str]]  # The first output of each run of one format, and the format.
    balanced: bool  # Even out the inputs before quantising.


def stacks_of(op: Op) -> dict[str, Stack]:
    """The op's fields that hold weights."""
    stacks = {}
    for name, value in vars(op).items():
        parts = value if isinstance(value, tuple) else (value,)
        if isinstance(parts[0], Matrix):
            stacks[name] = parts, getattr(op, "gated", False)
    return stacks


class WeightPlan:
    """The packed form of every distinct stack in a program. Nothing is read yet."""

    def __init__(
        self, program: Program, dtype: str, quantization: str | None, prefers_int16: bool
    ) -> None:
        self._dtype, self._quantization, self._prefers_int16 = dtype, quantization, prefers_int16
        ops = tuple(each for op in program.ops for each in _split_mixed_gate(op))
        self.program = replace(program, ops=ops)
        self.packings: dict[Stack, Packing] = {}
        self.sizes: dict[Stack, int] = {}
        bytes_by_format: Counter[str] = Counter()
        for index, op in enumerate(ops):
            for stack in stacks_of(op).values():
                if stack not in self.packings:
                    # Balancing a token table makes the logits worse.
                    bands, balanced = self._bands(stack, op, ops[index:]), isinstance(op, Linear)
                    self.packings[stack] = Packing(*stack, bands, balanced)
                    self.sizes[stack] = _native.packed_bytes(self.packings[stack])
                    bytes_by_format[bands[0][1]] += self.sizes[stack]
        self.num_bytes = bytes_by_format.total()
        self.format_name = quantization or bytes_by_format.most_common(1)[0][0].lower()
        self.is_imported = any(_is_imported(part) for parts, _ in self.packings for part in parts)

    def _bands(self, stack: Stack, op: Op, rest: tuple[Op, ...]) -> list[tuple[int, str]]:
        parts, gated = stack
        if self._quantization:
            for part in filter(_is_imported, parts):
                raise ModelLoadError(
                    f"{part.name} in {part.path} is already quantised, as {part.dtype}, and "
                    f"{self._quantization} would round it twice. Leave quantization out."
                )
            sensitive = _first_sensitive_output(op, rest) if self._quantization == "int4" else 0
            if sensitive is None:
                return [(0, "INT4")]
            return [(0, "INT4"), (sensitive, "INT8")] if sensitive else [(0, "INT8")]

        stored = [_native.format_read_from(part.dtype) for part in parts]
        plain = self._plain_format([part for part in parts if not _is_imported(part)])
        bands: list[tuple[int, str]] = []
        first = 0
        for part, name in zip(parts[:1] if gated else parts, stored, strict=False):
            name = name if _is_imported(part) else plain
            if not bands or bands[-1][1] != name:
                bands.append((first, name))
            first += part.outputs
        return bands

    def _plain_format(self, parts: list[Matrix]) -> str:
        stored = {_native.format_read_from(part.dtype) for part in parts}
        # Sums are fp32 in any float format, so one wider than the file's would gain nothing.
        exact = stored.pop() if len(stored) == 1 else "F32"
        dtype = self._dtype
        if dtype == "auto" and any(part.scales for part in parts):
            dtype = "half"  # FP8 is read as fp32, but has far fewer bits.
        if dtype in _EXACT_DTYPES or (exact == "F32" and dtype not in _NARROW_DTYPES):
            return exact
        if self._prefers_int16:
            return "INT16"
        return _NARROW_DTYPES[dtype] if exact == "F32" else exact


def _is_imported(matrix: Matrix) -> bool:
    """Whether it runs on the codes and scales of its file."""
    return _native.format_read_from(matrix.dtype) not in FLOAT_TYPES


def _split_mixed_gate(op: Op) -> Iterator[Op]:
    """A gate and its partner share strips, so two that cannot share a format become two ops."""
    if not (isinstance(op, Linear) and op.gated and len(op.parts) == 2):
        yield op
        return
    gate, up = op.parts
    if gate.dtype == up.dtype or not (_is_imported(gate) or _is_imported(up)):
        yield op
        return
    assert not op.accumulate
    gate_bias, up_bias = (None, None) if op.bias is None else op.bias.reshape(2, -1)
    yield replace(op, parts=(gate,), bias=gate_bias, gated=False)
    yield replace(
        op, parts=(up,), bias=up_bias, gated=False, activation=Activation.NONE, multiply=True
    )


def _first_sensitive_output(op: Op, rest: tuple[Op, ...]) -> int | None:
    """Where int4 gives way to 8 bits: token tables and attention's values lose the most."""
    if not isinstance(op, Linear):
        return 0
    for reader in rest[1:]:
        if isinstance(reader, Linear):
            break
        if isinstance(reader, CacheKv) and reader.v.buffer == op.out.buffer:
            return reader.v.offset - reader.v.offset % _native.STRIP_WIDTH
    return None
