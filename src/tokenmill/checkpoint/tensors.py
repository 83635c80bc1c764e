"""What a checkpoint hands out: vectors in memory, and matrices that are still in their files."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenmill.exceptions import ModelLoadError

Vector: TypeAlias = npt.NDArray[np.float32]


class Block(NamedTuple):
    """The unit in which a type stores a row: `weights` of them in `size` bytes."""

    weights: int
    size: int


FLOAT_TYPES = {"BF16": Block(1, 2), "F16": Block(1, 2), "F32": Block(1, 4)}

# GGUF's quantised types. Each block holds its own scales.
GGUF_TYPES = {
    "Q8_0": Block(32, 34),
    "Q4_0": Block(32, 18),
    "Q4_1": Block(32, 20),
    "Q5_0": Block(32, 22),
    "Q5_1": Block(32, 24),
    "Q2_K": Block(256, 84),
    "Q3_K": Block(256, 110),
    "Q4_K": Block(256, 144),
    "Q5_K": Block(256, 176),
    "Q6_K": Block(256, 210),
    "IQ4_NL": Block(32, 18),
    "IQ4_XS": Block(256, 136),
    "MXFP4": Block(32, 17),
    "NVFP4": Block(64, 36),
    "Q1_0": Block(128, 18),
    "Q2_0": Block(64, 18),
    "TQ1_0": Block(256, 54),
    "TQ2_0": Block(256, 66),
    "IQ1_S": Block(256, 50),
    "IQ1_M": Block(256, 56),
    "IQ2_XXS": Block(256, 66),
    "IQ2_XS": Block(256, 74),
    "IQ2_S": Block(256, 82),
    "IQ3_XXS": Block(256, 98),
    "IQ3_S": Block(256, 110),
}

# The quantised types of safetensors, whose scales are a second tensor. A byte of MXFP4_SPLIT
# holds two adjacent E2M1 weights, the first in its low nibble.
SCALED_TYPES = {"F8_E4M3": Block(1, 1), "MXFP4_SPLIT": Block(32, 16)}

BLOCKS = FLOAT_TYPES | GGUF_TYPES | SCALED_TYPES

ScaleType: TypeAlias = Literal["F32", "BF16", "F16", "E8M0"]  # An E8M0 byte e means 2**(e - 127).


@dataclass(frozen=True)
class Scales:
    """A row-major table of factors. Weight [o, i] is multiplied by [o // rows, i // columns].

    The table has ceil(inputs / columns) factors in each of its rows.
    """

    path: Path
    offset: int
    dtype: ScaleType
    rows: int
    columns: int


@dataclass(frozen=True)
class Matrix:
    """A weight of [outputs, inputs] in a file, not read yet. Equal matrices are stored once."""

    name: str
    path: Path
    offset: int  # Of the first element, in bytes from the start of the file.
    dtype: str  # A key of BLOCKS. `inputs` is a whole number of its blocks.
    outputs: int
    inputs: int
    transposed: bool = False  # Stored as [inputs, outputs], as in GPT-2. Only for FLOAT_TYPES.
    # The head size h, if the rows are in llama.cpp's order for queries and keys: within each
    # head, stored row 2i is output i, and stored row 2i + 1 is output i + h / 2. A gate whose
    # rows alternate with its partner's is one such head.
    interleaved_heads: int = 0
    scales: Scales | None = None  # For SCALED_TYPES and NVFP4. In GGUF they may be left out.
    count: int = 1  # Experts of this shape that lie end to end, as do their tables of scales.
    first_row: int = 0  # Within the tensor that it was cut from.
    # If not empty, the stored row of each output, as int32. They are bytes so that they hash.
    order: bytes = dataclasses.field(default=b"", repr=False)

    @property
    def row_bytes(self) -> int:
        block = BLOCKS[self.dtype]
        return self.inputs // block.weights * block.size

    def rows(self, start: int, count: int) -> "Matrix":
        """`count` of the outputs, from `start`, as a matrix of their own."""
        assert not (self.transposed or self.interleaved_heads or self.order) and self.count == 1
        return dataclasses.replace(
            self,
            name=f"{self.name}[{start}:{start + count}]",
            offset=self.offset + start * self.row_bytes,
            outputs=count,
            first_row=self.first_row + start,
            scales=self.scales and self._scales_from(self.scales, start),
        )

    def _scales_from(self, scales: Scales, start: int) -> Scales:
        if scales.rows >= self.outputs:
            return scales
        if start % scales.rows:
            raise ModelLoadError(
                f"Tensor {self.name} in {self.path} has one scale for {scales.rows} rows, "
                f"so it cannot be split at row {start}."
            )
        scale_bytes = 1 if scales.dtype == "E8M0" else FLOAT_TYPES[scales.dtype].size
        skipped = start // scales.rows * -(-self.inputs // scales.columns)
        return dataclasses.replace(scales, offset=scales.offset + skipped * scale_bytes)
