"""The C++ kernels. Private: tokenmill.runner is their only user."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from tokenmill.engine.step import Step
from tokenmill.runner.adapters import PackedChanges
from tokenmill.runner.formats import Packing

BLOCK_SIZE: int
STRIP_WIDTH: int

class Adapter: ...

class Model:
    def __init__(self, target: str, threads: int, cores: int, /) -> None:
        """The steps of several models overlap while their threads fit in `cores`."""

    def pack(self, packing: Packing, /) -> int:
        """Matrices are numbered in the order of packing. Returns a hash of what was packed."""

    def start(
        self,
        ops: Sequence[tuple[str, Mapping[str, float | str | list[float]]]],
        buffer_widths: Sequence[int],
        vocab_size: int,
        num_blocks: int,
        /,
    ) -> None: ...
    def run(
        self, step: Step, /
    ) -> list[tuple[int, float, int, list[tuple[int, float, int]], bytes]]: ...
    def make_adapter(self, changes: PackedChanges, /) -> Adapter: ...
    def compute_logits(self, step: Step, out: npt.NDArray[np.float32], /) -> None: ...
    def touched_blocks(self) -> int: ...
    def waited_seconds(self) -> float: ...
    def start_profile(self) -> None: ...
    def profile(self) -> list[tuple[float, float]]: ...

def targets() -> list[str]: ...
def free_rows(target: str, /) -> int: ...
def prefers_int16(target: str, /) -> bool: ...
def format_read_from(dtype: str, /) -> str: ...
def packed_bytes(packing: Packing, /) -> int: ...
def cache_layout(
    heads_sizes_and_windows: Sequence[tuple[int, int, int | None]],
    state_shapes: Sequence[tuple[int, int]],
    /,
) -> tuple[int, list[tuple[int | None, int]]]:
    """The bytes of a block, and the fields of each `GroupShape`."""

def measure_read_bandwidth(target: str, threads: int, num_bytes: int, /) -> float: ...
def measure_multiply_add_peak(target: str, threads: int, /) -> float: ...
