"""Which format each matrix is packed in. The formats are named in csrc/weights/formats.h."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenmill import _native
from tokenmill.checkpoint.tensors import FLOAT_TYPES, Matrix
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.ops import (
    Activation,
    CacheKv,
    DraftHead,
    Embed,
    Experts,
    HeadLinear,
    Linear,
    Op,
    Overlay,
    Program,
    TextAttention,
    Transduce,
    WriteKv,
    WriteRows,
)

_EXACT_DTYPES = {"float", "float32"}
_NARROW_DTYPES = {"half": "F16", "float16": "F16", "bfloat16": "BF16"}
# The imported formats that have a narrow form, whose name adds an N.
NARROWED = frozenset(
    {"Q8_0", "IQ4_NL", "IQ4_XS", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"}
    | {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
)


class Stack(NamedTuple):
    """Matrices that are packed together."""

    parts: tuple[Matrix, ...]
    gated: bool
    num_experts: int = 1
    separate_inputs: bool = False  # Each expert has its own.


@dataclass(frozen=True)
class Packing:
    """How one stack is packed. The native code reads this by attribute name."""

    parts: tuple[Matrix, ...]
    gated: bool
    bands: list[tuple[int, str]]  # The first output of each run of one format, and the format.
    balanced: bool  # Even out the inputs before quantising.
    num_experts: int = 1
    separate_inputs: bool = False


def stacks_of(op: Op) -> dict[str, Stack]:
    """The op's fields that hold weights."""
    if isinstance(op, Experts):
        count = op.num_experts
        return {
            "gate_up": Stack(op.gate_up, op.gated and op.up is None, count),
            **({"up": Stack(op.up, False, count)} if op.up else {}),
            "down": Stack(op.down, False, count, separate_inputs=True),
        }
    if isinstance(op, HeadLinear):
        return {"parts": Stack(op.parts, False, op.num_heads, separate_inputs=True)}
    stacks = {}
    for name, value in vars(op).items():
        parts = value if isinstance(value, tuple) else (value,)
        if isinstance(parts[0], Matrix):
            stacks[name] = Stack(parts, getattr(op, "gated", False))
    if isinstance(op, Transduce):
        stacks["lstm"] = Stack(op.lstm, False, len(op.lstm), separate_inputs=True)
    return stacks


def is_imported(program: Program) -> bool:
    """Whether any of its weights are quantised already."""
    stacks = (stack for op in program.ops for stack in stacks_of(op).values())
    return any(_is_imported(part) for stack in stacks for part in stack.parts)


def can_quantize(program: Program) -> bool:
    """Whether int8 and int4 can be made of all its weights."""
    stacks = (stack for op in program.ops for stack in stacks_of(op).values())
    return not any(_is_coarse(part) for stack in stacks for part in stack.parts)


class WeightPlan:
    """The packed form of every distinct stack in a program. Nothing is read yet."""

    def __init__(
        self,
        program: Program,
        dtype: str,
        quantization: str | None,
        prefers_int16: bool,
        prefers_narrow: bool = False,
    ) -> None:
        self._eight_bits = "INT8N" if prefers_narrow else "INT8"
        self._narrowed = NARROWED if prefers_narrow else frozenset()
        self._dtype, self._quantization, self._prefers_int16 = dtype, quantization, prefers_int16
        self.program = _split_mixed_gates(program)
        ops = self.program.ops
        self._has_experts = any(isinstance(op, Experts) for op in ops)
        self.packings: dict[Stack, Packing] = {}
        self.sizes: dict[Stack, int] = {}
        for index, op in enumerate(ops):
            for stack in stacks_of(op).values():
                if stack not in self.packings:
                    self._add(op, stack, self._bands(stack, index))
        bytes_by_format: Counter[str] = Counter()
        for stack, size in self.sizes.items():
            bytes_by_format[self.packings[stack].bands[0][1].removesuffix("N")] += size
        self.format_name = quantization or bytes_by_format.most_common(1)[0][0].lower()
        self.step_bytes = self.bytes_read(ops)
        self.num_own_stacks = len(self.packings)  # Those of a drafting head come after them.
        if head := self.program.draft_head:
            self._add_head(head)
        self.num_bytes = sum(self.sizes.values())

    def bytes_read(self, ops: Iterable[Op]) -> int:
        """The weights that one row reads in these ops."""
        return sum(
            int(self.sizes[stack] * _share_read(op))
            for op in ops
            for stack in stacks_of(op).values()
        )

    def _add(self, op: Op, stack: Stack, bands: list[tuple[int, str]]) -> None:
        bands = [(first, f"{name}N" if name in self._narrowed else name) for first, name in bands]
        # Balancing a token table makes the logits worse.
        balanced = isinstance(op, Linear | HeadLinear | Experts)
        self.packings[stack] = Packing(bands=bands, balanced=balanced, **stack._asdict())
        self.sizes[stack] = _native.packed_bytes(self.packings[stack])

    def _add_head(self, head: DraftHead) -> None:
        name = "INT4" if head.quantization == "int4" else self._eight_bits
        for op in (op for program in head.programs for op in program.ops):
            for stack in stacks_of(op).values():
                if stack in self.packings:
                    continue
                is_fixed = _is_exact(op) or any(map(_is_imported, stack.parts))
                is_rounded = head.quantization and not is_fixed
                self._add(op, stack, [(0, name)] if is_rounded else self._stored_bands(stack, op))

    def _bands(self, stack: Stack, index: int) -> list[tuple[int, str]]:
        op = self.program.ops[index]
        if self._quantization and not _is_exact(op):
            for part in filter(_is_coarse, stack.parts):
                raise ModelLoadError(
                    f"{part.name} in {part.path} is already quantised, as {part.dtype}, and "
                    f"{self._quantization} would round it twice. Leave quantization out, or "
                    "use a Q8_0 or 16-bit file."
                )
            if self._quantization == "int8":
                return [(0, self._eight_bits)]
            return [
                (first, self._eight_bits if name == "INT8" else name)
                for first, name in self._int4_bands(index)
            ]
        return self._stored_bands(stack, op)

    def _stored_bands(self, stack: Stack, op: Op) -> list[tuple[int, str]]:
        parts, dtype = stack.parts, "float32" if _is_exact(op) else self._dtype
        plain = self._plain_format([part for part in parts if not _is_imported(part)], dtype)
        if plain == "INT16" and self._has_many_rows(op):
            plain = "INT15"
        bands: list[tuple[int, str]] = []
        first = 0
        for part in parts[:1] if stack.gated or stack.num_experts > 1 else parts:
            name = _native.format_read_from(part.dtype) if _is_imported(part) else plain
            if not bands or bands[-1][1] != name:
                bands.append((first, name))
            first += part.outputs
        return bands

    def _has_many_rows(self, op: Op) -> bool:
        """Only such products gain from INT15: those of towers, and of encoders of text."""
        ops = self.program.ops
        is_encoder = any(isinstance(each, TextAttention) and each.after for each in ops)
        return isinstance(ops[-1], WriteRows | WriteKv) or (is_encoder and isinstance(op, Linear))

    def _int4_bands(self, index: int) -> list[tuple[int, str]]:
        """More bits go where 4 lose the most: values, and the MLP's output, above all early on."""
        # Text must get the same bits whether or not the model can see.
        ops: list[Op] = [op for op in self.program.ops if not isinstance(op, Overlay)]
        index = ops.index(op := self.program.ops[index])
        depth = index / len(ops)
        if self._has_experts:
            # What every row passes through matters most, and is a small share of the bytes.
            return [(0, "INT4" if isinstance(op, Experts) else "INT8")]
        if not isinstance(op, Linear):
            return [(0, "INT6")]
        previous = ops[index - 1]
        if isinstance(previous, Linear) and previous.out == op.x:
            return [(0, "INT5" if 1 / 8 < depth < 11 / 12 else "INT6")]
        for reader in itertools.takewhile(
            lambda each: not isinstance(each, Linear), ops[index + 1 :]
        ):
            if (values := _values_read_by(reader, op)) is not None:
                first, name = (
                    values - values % _native.STRIP_WIDTH,
                    "INT8" if depth < 1 / 6 else "INT6",
                )
                return [(0, "INT4"), (first, name)] if first else [(0, name)]
        return [(0, "INT4")]

    def _plain_format(self, parts: list[Matrix], dtype: str) -> str:
        stored = {_native.format_read_from(part.dtype) for part in parts}
        # Sums are fp32 in any float format, so one wider than the file's would gain nothing.
        exact = stored.pop() if len(stored) == 1 else "F32"
        if dtype == "auto" and any(part.dtype == "F8_E4M3" for part in parts):
            dtype = "half"  # FP8 is read as fp32, but has far fewer bits.
        if dtype in _EXACT_DTYPES or (exact == "F32" and dtype not in _NARROW_DTYPES):
            return exact
        if self._prefers_int16:
            return "INT16"
        return _NARROW_DTYPES[dtype] if exact == "F32" else exact


def _share_read(op: Op) -> float:
    """Of its weights, for one row."""
    if isinstance(op, Experts):
        return op.routing.top_k / op.num_experts
    return getattr(op, "share_read", not isinstance(op, Embed))


def _is_exact(op: Op) -> bool:
    return isinstance(op, Linear) and op.exact


def _is_imported(matrix: Matrix) -> bool:
    """Whether it runs on the codes and scales of its file."""
    return _native.format_read_from(matrix.dtype) not in FLOAT_TYPES


def _split_mixed_gates(program: Program) -> Program:
    ops = tuple(each for op in program.ops for each in _split_mixed_gate(op))
    if head := program.draft_head:
        cover = head.cover and _split_mixed_gates(head.cover)
        head = replace(head, draft=_split_mixed_gates(head.draft), cover=cover)
    return replace(program, ops=ops, draft_head=head)


def _is_coarse(matrix: Matrix) -> bool:
    """Too coarse to quantise again: int8 would mend none of its error, and int4 would double it."""
    return _is_imported(matrix) and matrix.dtype != "Q8_0"


def _split_mixed_gate(op: Op) -> Iterator[Op]:
    """A gate and its partner share strips, so two that cannot share a format become two ops."""
    if isinstance(op, Experts):
        yield _split_mixed_experts(op)
        return
    if not (isinstance(op, Linear) and op.gated and len(op.parts) == 2):
        yield op
        return
    gate, up = op.parts
    if _can_share_format(gate, up):
        yield op
        return
    assert not op.accumulate
    gate_bias, up_bias = (None, None) if op.bias is None else op.bias.reshape(2, -1)
    yield replace(op, parts=(gate,), bias=gate_bias, gated=False)
    yield replace(
        op, parts=(up,), bias=up_bias, gated=False, activation=Activation.NONE, multiply=True
    )


def _split_mixed_experts(op: Experts) -> Experts:
    half = len(op.gate_up) // 2
    if op.gate_up[0].outputs != op.down[0].inputs or op.up or not op.gated:  # Not two parts.
        return op
    if _can_share_format(op.gate_up[0], op.gate_up[half]):
        return op
    op = replace(op, gate_up=op.gate_up[:half], up=op.gate_up[half:])
    if op.gate_up_bias is None:
        return op
    gate_bias, up_bias = op.gate_up_bias.reshape(op.num_experts, 2, -1).swapaxes(0, 1)
    return replace(op, gate_up_bias=gate_bias.ravel(), up_bias=up_bias.ravel())


def _can_share_format(first: Matrix, second: Matrix) -> bool:
    return first.dtype == second.dtype or not (_is_imported(first) or _is_imported(second))


def _values_read_by(reader: Op, op: Linear) -> int | None:
    """Where attention's values start among the op's outputs."""
    if isinstance(reader, CacheKv | TextAttention) and reader.k.buffer == op.out.buffer:
        # Gemma 4 norms its values into another buffer. They are the last columns all the same.
        return op.out.width - reader.v.width
    if isinstance(reader, CacheKv) and reader.v.buffer == op.out.buffer:
        return reader.v.offset
    return None
