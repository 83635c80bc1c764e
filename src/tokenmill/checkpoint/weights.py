"""The tensors of a checkpoint, by name."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import numpy as np

from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.safetensors import ELEMENT_BYTES, Tensor, read_header
from tokenmill.checkpoint.tensors import Matrix, StoredType, Vector
from tokenmill.exceptions import ModelLoadError

_SAMPLE_BYTES = 256
_COMPARISON_BYTES = 2**20


class Weights:
    """Hands out a tensor only if it has the shape that the caller expects."""

    def __init__(self, model_name: str, files: Iterable[Path]) -> None:
        self.model_name = model_name
        self._tensors: dict[str, Tensor] = {}
        for path in files:
            for tensor in read_header(path):
                first = self._tensors.setdefault(tensor.name, tensor)
                if first is not tensor:
                    raise ModelLoadError(
                        f"Tensor {quoted(tensor.name)} is in both {first.path} and {path}."
                    )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def matrix(self, name: str, outputs: int, inputs: int, *, transposed: bool = False) -> Matrix:
        tensor = self._checked(name, (inputs, outputs) if transposed else (outputs, inputs))
        dtype = cast(StoredType, tensor.dtype)
        return Matrix(name, tensor.path, tensor.offset, dtype, outputs, inputs, transposed)

    def vector(self, name: str, length: int) -> Vector:
        tensor = self._checked(name, (length,))
        data = tensor.read(0, tensor.size)
        if tensor.dtype == "BF16":  # The upper half of a float32.
            values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, f"<f{ELEMENT_BYTES[tensor.dtype]}").astype(np.float32)
        if not np.isfinite(values).all():
            raise ModelLoadError(f"Tensor {name} in {tensor.path} holds NaN or infinity.")
        return values

    def are_equal(self, first_name: str, second_name: str) -> bool:
        first, second = self._tensors[first_name], self._tensors[second_name]
        if (first.dtype, first.shape, first.size) != (second.dtype, second.shape, second.size):
            return False
        return all(
            first.read(start, _COMPARISON_BYTES) == second.read(start, _COMPARISON_BYTES)
            for start in range(0, first.size, _COMPARISON_BYTES)
        )

    def digest(self) -> bytes:
        """A hash of each tensor's name, type and shape, and of its first, middle and last bytes.

        It tells fine-tunes apart without reading them whole, and ignores how files are sharded.
        """
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            digest.update(ascii((name, tensor.dtype, tensor.shape)).encode())
            for start in (0, tensor.size // 2, max(0, tensor.size - _SAMPLE_BYTES)):
                digest.update(tensor.read(start, _SAMPLE_BYTES))
        return digest.digest()

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelLoadError(
                f"{self.model_name} has no tensor {name}, which its config.json calls for."
            )
        if tensor.dtype not in ELEMENT_BYTES:
            raise ModelLoadError(
                f"Tensor {name} in {tensor.path} has type {tensor.dtype}. tokenmill reads "
                f"{', '.join(ELEMENT_BYTES)} checkpoints, not ones that are already quantised."
            )
        if tensor.shape != shape:
            raise ModelLoadError(
                f"Tensor {name} in {tensor.path} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}."
            )
        return tensor
