"""A GGUF model, whole or split: its metadata, and where each tensor lies.

Native code reads at the offsets found here, so none of them is taken on trust.
"""

import dataclasses
import math
from pathlib import Path

from tokenmill.checkpoint.gguf import ollama
from tokenmill.checkpoint.gguf.header import Header, TensorRecord, malformed_error, read_header
from tokenmill.checkpoint.gguf.names import shard_names
from tokenmill.checkpoint.messages import cut_short_error, quoted
from tokenmill.checkpoint.stored import StoredTensor
from tokenmill.checkpoint.tensors import BLOCKS, Block
from tokenmill.exceptions import ModelLoadError

_DEFAULT_ALIGNMENT = 32

# ggml's types by id. Those that are not in BLOCKS are here to be refused by name.
_TYPE_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
# Forks of llama.cpp gave these types' ids to blocks of other sizes.
_CONTESTED_TYPES = ("Q2_0", "F8_E4M3")
_TYPES_WITH_FACTORS = ("NVFP4", "F8_E4M3")
_ROTATION_KEYS = "prism.hadamard."
_TOKEN_LIST = "masked_embd_ordering"  # Of a Gemma 4 assistant. No other tensor may be of integers.
_BLOCKS = BLOCKS | {"I32": Block(1, 4)}


class GGUFFile:
    """Opens a file. For a split model, `path` may be any shard, and the others lie beside it.

    Settings and tensors have llama.cpp's names, even if Ollama wrote the file.
    """

    def __init__(self, path: Path) -> None:
        headers = _shard_headers(path)
        self.path = headers[0].path
        self.metadata = headers[0].metadata  # Numbers, strings, and lists of either.
        self.tensors: dict[str, StoredTensor] = {}  # Those of its towers too, if it has any.
        for header in headers:
            for tensor in located_tensors(header):
                if (first := self.tensors.setdefault(tensor.name, tensor)) is not tensor:
                    also = "" if first.path == tensor.path else f", once in {first.path.name}"
                    raise malformed_error(
                        tensor.path, f"tensor {quoted(tensor.name)} appears twice{also}"
                    )
        expected = self.metadata.get("split.tensors.count", len(self.tensors))
        if len(headers) > 1 and expected != len(self.tensors):
            raise ModelLoadError(
                f"The shards of {self.path} hold {len(self.tensors)} tensors, but it calls for "
                f"{quoted(expected)}. They may come from different models."
            )
        if any(key.startswith(_ROTATION_KEYS) for key in self.metadata):
            raise ModelLoadError(
                f"{self.path} has weights that were rotated for PrismML's fork of llama.cpp "
                f"({_ROTATION_KEYS}*), which tokenmill does not run."
            )
        self.lost_settings = ollama.respell(self.metadata, self.tensors)
        self._attach_factors()

    def _attach_factors(self) -> None:
        """NAME.scale multiplies NAME.weight. NAME.input_scale only serves to round activations."""
        for name, weight in list(self.tensors.items()):
            if weight.dtype not in _TYPES_WITH_FACTORS or not name.endswith(".weight"):
                continue
            stem = name.removesuffix(".weight")
            self.tensors.pop(f"{stem}.input_scale", None)
            # Every Gemma 4 mixture has this tensor, which its router applies.
            is_routed = stem.endswith(".ffn_down_exps") and (
                self.metadata.get("general.architecture") == "gemma4"
            )
            if not is_routed and (factors := self.tensors.pop(f"{stem}.scale", None)):
                if (factors.dtype, factors.shape) != ("F32", (math.prod(weight.shape[:-2]),)):
                    raise factors.error(f"must have one F32 value for each matrix of {name}")
                self.tensors[name] = dataclasses.replace(weight, factors=factors)


def _shard_headers(path: Path) -> list[Header]:
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):  # Merging shards leaves a count of 0.
        return [given]
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise ModelLoadError(
            f"{path} is one of {quoted(count)} shards, and its name does not say so. "
            "Shards must keep their names, such as model-00001-of-00003.gguf."
        )
    headers = []
    for number, shard in enumerate(paths):
        header = given if shard == path else read_header(shard)
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (number, count):
            raise ModelLoadError(f"{shard} is not shard {number + 1} of {count}, despite its name.")
        headers.append(header)
    return headers


def located_tensors(header: Header) -> list[StoredTensor]:
    alignment = header.metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise malformed_error(header.path, f"its alignment {quoted(alignment)} is no power of two")
    data_start = -(-header.size // alignment) * alignment

    tensors = []
    end = 0
    records = sorted(filter(_is_real, header.records), key=lambda record: record.offset)
    limits = [record.offset for record in records[1:]] + [None]
    for record, limit in zip(records, limits, strict=False):
        dtype = _type_name(header.path, record)
        if problem := _misplacement(record, dtype, alignment, end):
            raise malformed_error(header.path, f"tensor {quoted(record.name)} {problem}")
        size = math.prod(record.shape) // _BLOCKS[dtype].weights * _BLOCKS[dtype].size
        offset = data_start + record.offset
        tensors.append(StoredTensor(record.name, header.path, dtype, record.shape, offset, size))
        end = record.offset + size
        room = (max(end, header.file_size - data_start) if limit is None else limit) - record.offset
        if dtype in _CONTESTED_TYPES and not 0 <= room - size < alignment:
            raise ModelLoadError(
                f"Tensor {quoted(record.name)} in {header.path} takes {room:,} bytes, where "
                f"llama.cpp's {dtype} takes {size:,}, so it is for a fork that has another type "
                "under that number. Use a file for llama.cpp itself, such as Q2_0_g64 or Q4_K_M."
            )
    if tensors and data_start + end > header.file_size:
        raise cut_short_error(header.path, header.file_size, data_start + end)
    return tensors


def _is_real(record: TensorRecord) -> bool:
    """Ollama gives empty lists of factors to a Phi that has none."""
    return not (record.name.startswith("rope_factors_") and record.shape == (0,))


def _type_name(path: Path, record: TensorRecord) -> str:
    name = _TYPE_NAMES.get(record.type_id, f"number {record.type_id}")
    if name not in (_BLOCKS if record.name == _TOKEN_LIST else BLOCKS):
        raise ModelLoadError(
            f"Tensor {quoted(record.name)} in {path} has type {name}, which tokenmill "
            "does not run. Use the model's Q4_K_M, IQ4_XS or Q8_0 file."
        )
    return name


def _misplacement(record: TensorRecord, dtype: str, alignment: int, end: int) -> str | None:
    """`end` is where the tensor before this one ends."""
    if 0 in record.shape:
        return "is empty"
    if record.shape[-1] % (weights := _BLOCKS[dtype].weights):
        return f"has rows of {record.shape[-1]:,} weights, but a block of {dtype} has {weights}"
    if record.offset % alignment:
        return f"does not start at a multiple of {alignment} bytes"
    if record.offset < end:
        return "overlaps another"
    return None
