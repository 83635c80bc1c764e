"""A checkpoint in one or more safetensors files."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.protocol import find_tensor
from tokenmill.checkpoint.safetensors import read_header
from tokenmill.checkpoint.stored import StoredTensor
from tokenmill.checkpoint.tensors import FLOAT_TYPES, Matrix, Vector
from tokenmill.exceptions import ModelLoadError


class SafetensorsCheckpoint:
    config_name = "config.json"

    def __init__(self, model_name: str, files: Iterable[Path]) -> None:
        self.model_name = model_name
        tensors: dict[str, StoredTensor] = {}
        for path in files:
            for tensor in read_header(path):
                first = tensors.setdefault(tensor.name, tensor)
                if first is not tensor:
                    raise ModelLoadError(
                        f"Tensor {quoted(tensor.name)} is in both {first.path} and {path}."
                    )
        self.tensors: Mapping[str, StoredTensor] = tensors

    def matrix(self, name: str, outputs: int, inputs: int, *, transposed: bool = False) -> Matrix:
        tensor = find_tensor(self, name, (inputs, outputs) if transposed else (outputs, inputs))
        if tensor.dtype not in FLOAT_TYPES:
            raise tensor.error(
                f"has type {tensor.dtype}. tokenmill reads {', '.join(FLOAT_TYPES)} checkpoints, "
                "not ones that are already quantised"
            )
        return Matrix(name, tensor.path, tensor.offset, tensor.dtype, outputs, inputs, transposed)

    def vector(self, name: str, length: int) -> Vector:
        return find_tensor(self, name, (length,)).floats()
