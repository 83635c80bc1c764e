"""A checkpoint in one or more safetensors files."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.protocol import find_tensor, missing_error
from tokenmill.checkpoint.safetensors import read_header
from tokenmill.checkpoint.stored import StoredTensor
from tokenmill.checkpoint.tensors import (
    FLOAT_TYPES,
    SCALED_TYPES,
    Matrix,
    Scales,
    ScaleType,
    Vector,
)
from tokenmill.exceptions import ModelLoadError

_E8M0_TYPES = ("F8_E8M0", "U8")


class SafetensorsCheckpoint:
    config_name = "config.json"

    def __init__(self, model_name: str, files: Iterable[Path]) -> None:
        self.model_name = model_name
        tensors: dict[str, StoredTensor] = {}
        for path in files:
            for tensor in read_header(path):
                # MXFP4 stores a matrix NAME as NAME_blocks and NAME_scales.
                first = tensors.setdefault(tensor.name.removesuffix("_blocks"), tensor)
                if first is not tensor:
                    raise ModelLoadError(
                        f"Tensor {quoted(tensor.name)} is in both {first.path} and {path}."
                    )
        self.tensors: Mapping[str, StoredTensor] = tensors

    def vector(self, name: str, length: int) -> Vector:
        return find_tensor(self, name, (length,)).floats()

    def matrix(
        self, name: str, outputs: int, inputs: int, transposed: bool = False, count: int = 0
    ) -> Matrix:
        outer = (count,) if count else ()  # The start of the tensor's shape, and of its scales'.
        if name in self.tensors and self.tensors[name].name != name:
            return self._mxfp4_matrix(name, outer, outputs, inputs)  # It is never transposed.
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        tensor = find_tensor(self, name, outer + shape)
        matrix = tensor.matrix(name, outputs, inputs, transposed=transposed, count=count or 1)
        if tensor.dtype in FLOAT_TYPES:
            return matrix
        if tensor.dtype != "F8_E4M3":
            raise tensor.error(
                f"has type {tensor.dtype}. Of weights that are already quantised, tokenmill "
                "reads F8_E4M3, MXFP4 and GGUF"
            )
        if transposed:
            raise tensor.error("is both transposed and quantised, which is not supported")
        return dataclasses.replace(matrix, scales=self._fp8_scales(name, outer, outputs, inputs))

    def _mxfp4_matrix(self, name: str, outer: tuple[int, ...], outputs: int, inputs: int) -> Matrix:
        block = SCALED_TYPES["MXFP4_SPLIT"]
        if inputs % block.weights:
            raise self.tensors[name].error(f"cannot hold rows of {inputs} weights in whole blocks")
        codes = find_tensor(self, name, (*outer, outputs, inputs // block.weights, block.size))
        table = find_tensor(self, f"{name}_scales", codes.shape[:-1])
        if codes.dtype != "U8":
            raise codes.error(f"has type {codes.dtype}, but must be U8")
        if table.dtype not in _E8M0_TYPES:
            raise table.error(f"has type {table.dtype}, but must be U8")
        scales = Scales(table.path, table.offset, "E8M0", rows=1, columns=block.weights)
        matrix = codes.matrix(name, outputs, inputs, scales=scales, count=math.prod(outer))
        return dataclasses.replace(matrix, dtype="MXFP4_SPLIT")

    def _fp8_scales(self, name: str, outer: tuple[int, ...], outputs: int, inputs: int) -> Scales:
        # Despite its name, weight_scale_inv multiplies the weights too.
        table = self.tensors.get(f"{name}_scale_inv") or self.tensors.get(f"{name}_scale")
        if table is None:
            raise missing_error(self, f"{name}_scale")
        if table.dtype not in (*FLOAT_TYPES, *_E8M0_TYPES):
            raise table.error(f"has type {table.dtype}, which is not a type for scales")
        shape = table.shape[len(outer) :]
        down, across, *deeper = shape + (1,) * (2 - len(shape))
        rows, columns = _covered_by_each(down, outputs), _covered_by_each(across, inputs)
        if table.shape[: len(outer)] != outer or deeper or not rows or not columns:
            raise table.error(
                f"has shape {list(table.shape)}, which does not divide "
                f"{[*outer, outputs, inputs]} into blocks"
            )
        dtype = "E8M0" if table.dtype in _E8M0_TYPES else cast(ScaleType, table.dtype)
        return Scales(table.path, table.offset, dtype, rows, columns)


def _covered_by_each(scales: int, weights: int) -> int | None:
    """How many weights share a scale: all of them, or a power of two with a shorter last run."""
    if scales == 1:
        return weights
    sizes = (2**power for power in range(weights.bit_length()))
    return next((size for size in sizes if -(-weights // size) == scales), None)
