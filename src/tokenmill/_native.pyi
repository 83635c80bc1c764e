"""The C++ kernels. Private: tokenmill.runner is their only user."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
import numpy.typing as npt

from tokenmill.engine.step import Step

BLOCK_SIZE: int

class Format(Enum):
    F32 = 0
    F16 = 1
    BF16 = 2
    INT16 = 3
    INT8 = 4
    INT4 = 5

class Activation(Enum):
    NONE = 0
    SILU = 1
    GELU_TANH = 2

class Source:
    def __init__(
        self,
        name: str,
        path: bytes,
        offset: int,
        format: Format,
        outputs: int,
        inputs: int,
        transposed: bool,
        /,
    ) -> None: ...

class WeightSpec:
    def __init__(
        self,
        parts: Sequence[Source],
        gated: bool,
        format: Format,
        int8_from: int,
        balanced: bool,
        /,
    ) -> None: ...
    @property
    def num_bytes(self) -> int: ...

class Columns:
    def __init__(self, buffer: int, width: int, offset: int, /) -> None: ...

class Rope:
    def __init__(self, frequencies: Sequence[float], magnitude: float, /) -> None: ...

class Model:
    def __init__(self, target: str, threads: int, buffer_widths: Sequence[int], /) -> None: ...
    def add_weights(self, spec: WeightSpec, /) -> int: ...
    def add_rope(self, rope: Rope, /) -> int: ...
    def add_embed(self, out: Columns, table: int, scale: float, by_position: bool, /) -> None: ...
    def add_norm(
        self,
        x: Columns,
        out: Columns,
        weight: Sequence[float],
        bias: Sequence[float] | None,
        eps: float,
        centered: bool,
        accumulate: bool,
        /,
    ) -> None: ...
    def add_linear(
        self,
        x: Columns,
        out: Columns,
        weights: int,
        bias: Sequence[float] | None,
        activation: Activation,
        accumulate: bool,
        /,
    ) -> None: ...
    def add_attention(
        self,
        q: Columns,
        k: Columns,
        v: Columns,
        out: Columns,
        head_size: int,
        scale: float,
        rope: int | None,
        window: int | None,
        soft_cap: float | None,
        /,
    ) -> None: ...
    def add_logits(self, x: Columns, head: int, soft_cap: float | None, /) -> None: ...
    def start(self, vocab_size: int, num_blocks: int, /) -> None: ...
    def run(self, step: Step, /) -> list[tuple[int, float, int, list[tuple[int, float, int]]]]: ...
    def compute_logits(self, step: Step, out: npt.NDArray[np.float32], /) -> None: ...
    def start_profile(self) -> None: ...
    def profile(self) -> list[tuple[float, float]]: ...

def targets() -> list[str]: ...
def block_bytes(num_layers: int, num_kv_heads: int, head_size: int, /) -> int: ...
def measure_read_bandwidth(target: str, threads: int, num_bytes: int, /) -> float: ...
def measure_multiply_add_peak(target: str, threads: int, /) -> float: ...
