"""A checkpoint's dotted tensor names, as attributes."""

import dataclasses
from collections.abc import Iterator, Sequence

from tokenmill.checkpoint.safetensors import ELEMENT_BYTES
from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.checkpoint.weights import Weights
from tokenmill.exceptions import ModelLoadError


@dataclasses.dataclass(frozen=True)
class Projection:
    matrix: Matrix
    bias: Vector | None = None

    def split(self, *sizes: int) -> list["Projection"]:
        """The projections that a checkpoint has fused into this one, which has no bias."""
        whole = self.matrix
        assert sum(sizes) == whole.outputs and not whole.transposed and self.bias is None
        parts, start = [], 0
        for size in sizes:
            name = f"{whole.name}[{start}:{start + size}]"
            offset = whole.offset + start * whole.inputs * ELEMENT_BYTES[whole.dtype]
            parts.append(dataclasses.replace(whole, name=name, offset=offset, outputs=size))
            start += size
        return [Projection(part) for part in parts]


class Module:
    """`root.model.norm.vector(64)` is the tensor "model.norm.weight", checked to have 64 values."""

    def __init__(self, weights: Weights, prefix: str = "") -> None:
        self._weights = weights
        self._prefix = prefix

    def __getattr__(self, name: str) -> "Module":
        if name.startswith("_"):
            raise AttributeError(name)
        return self._child(name)

    def first_of(self, names: Sequence[str]) -> "Module":
        """The child that exists, of those that checkpoints use for one thing. "" is this module."""
        children = [self._child(name) if name else self for name in names]
        return next((child for child in children if child.exists()), children[0])

    def exists(self) -> bool:
        return self._weights.has_prefix(self._prefix)

    def numbered(self, count: int) -> Iterator[tuple[int, "Module"]]:
        """The children 0 to count - 1, which must be all that there are."""
        if (extra := self._child(str(count))).exists():
            raise self._disowned(f"{extra._prefix}*")
        return ((index, self._child(str(index))) for index in range(count))

    def matrix(self, outputs: int, inputs: int) -> Matrix:
        return self._weights.matrix(self._prefix + "weight", outputs, inputs)

    def vector(self, length: int, name: str = "weight") -> Vector:
        return self._weights.vector(self._prefix + name, length)

    def projection(
        self, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False
    ) -> Projection:
        if not bias and self._prefix + "bias" in self._weights:
            raise self._disowned(self._prefix + "bias")
        name = self._prefix + "weight"
        matrix = self._weights.matrix(name, outputs, inputs, transposed=transposed)
        return Projection(matrix, self.vector(outputs, "bias") if bias else None)

    def head(self, embedding: Matrix, *, tied: bool) -> Matrix:
        """This output layer. As in transformers, a stored one that differs outranks `tied`."""
        name = self._prefix + "weight"
        if tied and (name not in self._weights or self._weights.are_equal(name, embedding.name)):
            return embedding
        return self.projection(embedding.outputs, embedding.inputs).matrix

    def _child(self, name: str) -> "Module":
        return Module(self._weights, f"{self._prefix}{name}.")

    def _disowned(self, name: str) -> ModelLoadError:
        return ModelLoadError(
            f"{self._weights.model_name} has the tensor {name}, "
            "which its config.json leaves no place for."
        )
