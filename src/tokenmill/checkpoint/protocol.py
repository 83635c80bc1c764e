"""What a model family reads its weights from, whatever the format of the files."""

from collections.abc import Mapping
from typing import Protocol

from tokenmill.checkpoint.stored import StoredTensor
from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.exceptions import ModelLoadError


class Checkpoint(Protocol):
    """A model's tensors, under the names and with the meanings that they have in transformers."""

    model_name: str
    config_name: str  # What messages call the source of the model's settings.
    tensors: Mapping[str, StoredTensor]

    def matrix(
        self, name: str, outputs: int, inputs: int, transposed: bool = False, count: int = 0
    ) -> Matrix:
        """`transposed` says that transformers keeps this matrix as [inputs, outputs].

        With a `count`, it is the matrices of that many experts, in a tensor of three dimensions.
        """

    def vector(self, name: str, length: int) -> Vector: ...


def find_tensor(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> StoredTensor:
    """The tensor, which must exist and have this shape."""
    tensor = checkpoint.tensors.get(name)
    if tensor is None:
        raise missing_error(checkpoint, name)
    if tensor.shape != shape:
        raise tensor.error(
            f"has shape {list(tensor.shape)}, but {checkpoint.config_name} calls for {list(shape)}"
        )
    return tensor


def missing_error(checkpoint: Checkpoint, name: str) -> ModelLoadError:
    return ModelLoadError(
        f"{checkpoint.model_name} has no tensor {name}, "
        f"which its {checkpoint.config_name} calls for."
    )
