"""Runs a tower on the native kernels, in pieces that are short enough for a stream to wait for."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenmill import _native
from tokenmill.models.ops import Linear, TowerAttention
from tokenmill.models.tower_builder import OUTPUT, SheetShape, Stage, TowerInput, TowerProgram
from tokenmill.runner.neighbors import NativeNeighbors
from tokenmill.runner.runner import NativeRunner
from tokenmill.runner.runtime import BLOCK_SIZE

_PIECE_PRODUCTS = 10**9  # For each thread: about 25 ms on an AVX2 core.
_PIECE_ROWS = [count * _native.TRACT_SIZE for count in (4, 2, 1)]
_LINE_BYTES = 64


class Piece(NamedTuple):
    """Some positions of one stage. The native code reads this by attribute name."""

    first_op: int
    end_op: int
    start: int
    end: int
    num_positions: int
    sheets: Sequence[memoryview]
    places: npt.NDArray[Any] | None


class Tower:
    def __init__(
        self, tower: TowerProgram, runner: NativeRunner, neighbors: NativeNeighbors
    ) -> None:
        """`runner` has its ops. `neighbors` is that of the model whose engine runs it."""
        self.program, self.runner, self._neighbors = tower, runner, neighbors
        self._identity = f"{self.runner.weight_format} {self.runner.weight_digest} ".encode()

    def source(self, given: TowerInput) -> "TowerSource":
        digest = hashlib.sha256(self._identity)
        digest.update(f"{given.rows.shape} {given.rows.dtype} {given.columns} ".encode())
        digest.update(np.ascontiguousarray(given.rows).data)
        digest.update(b"" if given.places is None else given.places.data)
        return TowerSource(self, given, digest.digest())

    def encode(self, given: TowerInput, output: memoryview) -> Iterator[None]:
        tower, length = self.program, len(given.rows)
        sheets = [output, *(_aligned(_scratch_bytes(each, length)) for each in tower.sheets[1:])]
        for stage in tower.stages:
            count = -(-length // stage.divisor)
            step = self._piece_rows(stage, count)
            places = given.places if stage.divisor == 1 else None
            for start in range(0, count, step):
                end = min(start + step, count)
                for sheet, feed in tower.feeds.items() if stage is tower.stages[0] else ():
                    rows = np.frombuffer(sheets[sheet], np.float32).reshape(length, -1)
                    rows[start:end] = feed(given, start, end)
                self._run(Piece(stage.first_op, stage.end_op, start, end, count, sheets, places))
                if end < count or stage is not tower.stages[-1]:
                    yield

    def _run(self, piece: Piece) -> None:
        model = self.runner.model
        self._neighbors.step(lambda: model.run_piece(piece), model.waited_seconds)

    def _piece_rows(self, stage: Stage, num_positions: int) -> int:
        if stage.most_rows:
            return math.ceil(num_positions / math.ceil(num_positions / stage.most_rows))
        products = 1  # For each row.
        for op in self.program.program.ops[stage.first_op : stage.end_op]:
            if isinstance(op, Linear):
                products += sum(part.inputs * part.outputs for part in op.parts)
            elif isinstance(op, TowerAttention):
                products += 2 * op.q.width * num_positions
        most = _PIECE_PRODUCTS * self.runner.threads // products
        return next((rows for rows in _PIECE_ROWS if rows <= most), _PIECE_ROWS[-1])


@dataclass(frozen=True, eq=False)
class TowerSource:
    """A span's `Source`."""

    tower: Tower
    given: TowerInput
    digest: bytes

    @property
    def num_rows(self) -> int:
        """Of its encoding."""
        return -(-len(self.given.rows) // self.tower.program.sheets[OUTPUT].divisor)

    @property
    def num_bytes(self) -> int:
        """What its request holds: the input, and the encoding."""
        return self.given.rows.nbytes + self._output_bytes()

    @property
    def scratch_bytes(self) -> int:
        """What the tower needs besides, while it runs."""
        sheets = self.tower.program.sheets[1:]
        return sum(_scratch_bytes(each, len(self.given.rows)) for each in sheets)

    def new_output(self) -> memoryview:
        return _aligned(self._output_bytes())

    def encode(self, output: memoryview) -> Iterator[None]:
        return self.tower.encode(self.given, output)

    def _output_bytes(self) -> int:
        return sheet_bytes(self.tower.program.sheets[OUTPUT], len(self.given.rows))


def sheet_bytes(shape: SheetShape, input_length: int) -> int:
    count = -(-input_length // shape.divisor)
    if not shape.head_size:
        return count * shape.width * 4
    num_blocks = shape.width // shape.head_size * -(-count // BLOCK_SIZE)
    return num_blocks * _native.head_block_bytes(shape.head_size)


def _scratch_bytes(shape: SheetShape, input_length: int) -> int:
    """Of a sheet that is not the output. Its keys and values lie in tracts."""
    if not shape.head_size:
        return sheet_bytes(shape, input_length)
    num_tracts = -(-input_length // (shape.divisor * _native.TRACT_SIZE))
    return shape.width // shape.head_size * num_tracts * _native.tract_bytes(shape.head_size)


def _aligned(num_bytes: int) -> memoryview:
    """A vector that straddles two lines of the CPU's cache takes two loads."""
    memory = np.empty(num_bytes + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :][:num_bytes].data
