"""What a checkpoint hands out: vectors in memory, and matrices that are still in their files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt

Vector: TypeAlias = npt.NDArray[np.float32]
StoredType: TypeAlias = Literal["BF16", "F16", "F32"]


@dataclass(frozen=True)
class Matrix:
    """A weight of [outputs, inputs] in a file, not read yet. Equal matrices are stored once."""

    name: str
    path: Path
    offset: int  # Of the first element, in bytes from the start of the file.
    dtype: StoredType
    outputs: int
    inputs: int
    transposed: bool = False  # Stored as [inputs, outputs], as in GPT-2.
