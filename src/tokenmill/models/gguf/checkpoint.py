"""A GGUF file as a `Checkpoint`, which undoes what llama.cpp's converter does to tensors."""

from collections.abc import Mapping

import numpy as np

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.protocol import find_tensor, missing_error
from tokenmill.checkpoint.stored import StoredTensor
from tokenmill.checkpoint.tensors import Matrix, Vector
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.definition import MAX_COUNT
from tokenmill.models.gguf.architecture import Architecture

_DRAFTER_KEYS = ("block_count", "nextn_predict_layers")
_HEAD_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
_ROTATED = (".q_proj.weight", ".k_proj.weight", ".q_proj.bias", ".k_proj.bias")


class GGUFCheckpoint:
    def __init__(
        self,
        model_name: str,
        config_name: str,
        file: GGUFFile,
        architecture: Architecture,
        head_size: int,
    ) -> None:
        self.model_name = model_name
        self.config_name = config_name
        self._architecture = architecture
        self._head_size = head_size

        tensors = architecture.tensors(file)
        layers = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
        names = {
            stored.format(layer): name.format(layer)
            for stored, name in architecture.tensor_names.items()
            for layer in range(min(len(layers), MAX_COUNT))
        }
        head_layers = _head_layers(file, architecture.name)
        heads = tuple(f"blk.{layer}." for layer in head_layers)
        names = {stored: name for stored, name in names.items() if not stored.startswith(heads)}
        if head_layers:
            names |= _head_names(architecture, head_layers[0])
        for stored in tensors:
            if stored not in names and not stored.startswith(heads):
                raise ModelLoadError(
                    f"Cannot run {model_name}: its tensor {quoted(stored)} is not supported "
                    f"in the architecture {architecture.name}."
                )
        self.tensors: Mapping[str, StoredTensor] = {
            names[stored]: tensor for stored, tensor in tensors.items() if stored in names
        }
        self._stored_names = {name: stored for stored, name in names.items()}

    def matrix(
        self, name: str, outputs: int, inputs: int, transposed: bool = False, count: int = 0
    ) -> Matrix:
        # The converter has turned GPT-2's matrices around, so none is transposed here.
        if count:
            tensor = self._find(name, (count, outputs, inputs))
            return tensor.matrix(name, outputs, inputs, count=count)
        is_flat = outputs == 1 and name in self.tensors and len(self.tensors[name].shape) == 1
        tensor = self._find(name, (inputs,) if is_flat else (outputs, inputs))
        head_size = self._head_size if self._is_interleaved(name) else 0
        return tensor.matrix(name, outputs, inputs, interleaved_heads=head_size)

    def vector(self, name: str, length: int) -> Vector:
        values = self._find(name, (length,)).floats()
        if self._is_interleaved(name):
            return values.reshape(-1, self._head_size // 2, 2).swapaxes(1, 2).flatten()
        is_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        is_norm |= name.startswith("mtp.pre_fc_norm_")
        if self._architecture.norms_include_one and is_norm:
            return values - np.float32(1)  # Adding 1 again gives the converter's sum exactly.
        return values

    def _is_interleaved(self, name: str) -> bool:
        return self._architecture.interleaves_heads and name.endswith(_ROTATED)

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self.tensors:
            raise missing_error(self, self._stored_names.get(name, name))
        return find_tensor(self, name, shape)


def _head_names(architecture: Architecture, layer: int) -> dict[str, str]:
    """A drafting head's block, under the names that Qwen's checkpoints have for it."""
    names = {
        stored.format(layer): name.replace("model.layers.{}.", "mtp.layers.0.")
        for stored, name in architecture.tensor_names.items()
        if name.startswith("model.layers.{}.")
    }
    return names | {
        f"blk.{layer}.nextn.{stored}.weight": f"mtp.{name}.weight"
        for stored, name in _HEAD_MODULES.items()
    }


def _head_layers(file: GGUFFile, architecture: str) -> range:
    """The last blocks may be a drafting head. No answer needs them, so none is refused."""
    end, count = (file.metadata.get(f"{architecture}.{key}") for key in _DRAFTER_KEYS)
    if isinstance(end, int) and isinstance(count, int) and count < min(end, MAX_COUNT):
        return range(end - count, end)
    return range(0)


def vocab_size(file: GGUFFile) -> int:
    table = file.tensors.get("token_embd.weight")
    if table is None or len(table.shape) != 2:
        raise ValueError("there is no matrix token_embd.weight")
    return table.shape[0]
