"""Parses the header of one GGUF file.

The file is "GGUF", a version, two counts, the metadata, a record for each tensor, and then the
tensors' data. Every count is checked before it is used, so a damaged one costs no time or memory.
"""

import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.checkpoint.messages import (
    LFS_POINTER_START,
    cut_short_error,
    lfs_pointer_error,
    quoted,
    unreadable_error,
)
from tokenmill.exceptions import ModelLoadError

MAGIC = b"GGUF"

# A vocabulary of 262,000 tokens with its merges takes about 16 MB and 1.3 million array items.
MAX_HEADER_BYTES = 64 * 2**20
MAX_ARRAY_ITEMS = 2**22  # In all of a file's arrays together.
MAX_KEYS = 2**16
MAX_TENSORS = 2**16
MAX_RANK = 4

_VERSIONS = (2, 3)
_FIRST_READ_BYTES = 2**16

# The types of metadata values, by their ids.
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBER_FORMATS = {
    0: "<B",
    1: "<b",
    2: "<H",
    3: "<h",
    4: "<I",
    5: "<i",
    _FLOAT32: "<f",
    7: "<?",
    10: "<Q",
    11: "<q",
    12: "<d",
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorRecord:
    name: str
    shape: tuple[int, ...]  # The outermost size first. The file has them the other way round.
    type_id: int
    offset: int  # From the start of the tensors' data.


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    records: list[TensorRecord]
    size: int
    file_size: int


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(path, file.read, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise unreadable_error(path, error) from error


def parse_header(path: Path, read: Callable[[int], bytes], file_size: int) -> Header:
    """`read` gives the file's next bytes. It is asked for at most twice what the header has."""
    return _Parser(path, read, file_size).header()


def has_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise unreadable_error(path, error) from error


def malformed_error(path: Path, problem: str) -> ModelLoadError:
    return ModelLoadError(f"{path} is not a valid GGUF file: {problem}.")


class _Parser:
    def __init__(self, path: Path, read: Callable[[int], bytes], file_size: int) -> None:
        self._path = path
        self._read = read
        self._file_size = file_size
        self._data = read(_FIRST_READ_BYTES)  # The start of the file, as far as it is read.
        self._position = 0
        self._array_items = 0

    def header(self) -> Header:
        self._check_opening()
        tensor_count = self._count("tensors", MAX_TENSORS)
        metadata = {}
        for _ in range(self._count("metadata keys", MAX_KEYS)):
            key = self._string()
            if key in metadata:
                raise self._malformed(f"the key {quoted(key)} appears twice")
            metadata[key] = self._value(key)
        records = [self._tensor_record() for _ in range(tensor_count)]
        return Header(self._path, metadata, records, self._position, self._file_size)

    def _check_opening(self) -> None:
        if self._data.startswith(LFS_POINTER_START.encode()):
            raise lfs_pointer_error(self._path)
        if self._take(len(MAGIC)) != MAGIC:
            raise self._malformed(f"it begins with {self._data[:16]!r}, not with {MAGIC!r}")
        version_bytes = self._take(4)
        version = int.from_bytes(version_bytes, "little")
        if int.from_bytes(version_bytes, "big") in _VERSIONS:
            raise ModelLoadError(
                f"{self._path} is a big-endian GGUF file. Use the model's little-endian file."
            )
        if version not in _VERSIONS:
            raise ModelLoadError(
                f"{self._path} is GGUF version {version}, and tokenmill reads versions 2 and 3."
            )

    def _value(self, key: str) -> Any:
        value_type = self._number("<I")
        if value_type == _STRING:
            return self._string()
        if value_type == _ARRAY:
            return self._array(key)
        value = self._number(self._number_format(key, value_type))
        # The shortest decimal with the same 32 bits is what the author wrote: 0.6, not 0.60000002.
        return float(str(np.float32(value))) if value_type == _FLOAT32 else value

    def _array(self, key: str) -> list[Any]:
        item_type, count = self._number("<I"), self._number("<Q")
        if item_type == _ARRAY:
            raise self._malformed(f"{quoted(key)} is an array of arrays")
        self._array_items += count
        if self._array_items > MAX_ARRAY_ITEMS:
            raise self._malformed(
                f"{quoted(key)} claims {count:,} items, and the limit for all arrays together "
                f"is {MAX_ARRAY_ITEMS:,}"
            )
        if item_type == _STRING:
            return self._strings(count)
        dtype = np.dtype(self._number_format(key, item_type))
        items: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return items

    def _tensor_record(self) -> TensorRecord:
        name, rank = self._string(), self._number("<I")
        if rank > MAX_RANK:
            raise self._malformed(f"tensor {quoted(name)} claims {rank:,} dimensions")
        # With no dimensions it is one number, as ik_llama.cpp writes Gemma 4's scale of a layer.
        shape = [self._number("<Q") for _ in range(rank)] or [1]
        return TensorRecord(name, tuple(reversed(shape)), self._number("<I"), self._number("<Q"))

    def _count(self, what: str, limit: int) -> int:
        count: int = self._number("<Q")
        if count > limit:
            raise self._malformed(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number_format(self, key: str, value_type: int) -> str:
        if value_type not in _NUMBER_FORMATS:
            raise self._malformed(f"{quoted(key)} has the unknown value type {value_type}")
        return _NUMBER_FORMATS[value_type]

    def _number(self, number_format: str) -> Any:
        return struct.unpack(number_format, self._take(struct.calcsize(number_format)))[0]

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        # A vocabulary makes this loop nearly all of the header's cost, so it calls no helper.
        strings = []
        data, end, length_at = self._data, self._position, _LENGTH.unpack_from
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self._read_to(start)
            end = start + length_at(data, end)[0]
            if end > len(data):
                data = self._read_to(end)
            # llama.cpp does not check the encoding, so a stray byte must not refuse a file.
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._position = end
        return strings

    def _take(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        if self._position > len(self._data):
            self._read_to(self._position)
        return self._data[start : self._position]

    def _read_to(self, end: int) -> bytes:
        if end > MAX_HEADER_BYTES:
            raise self._malformed(
                f"its header claims {end:,} bytes or more, and the limit is {MAX_HEADER_BYTES:,}"
            )
        wanted = min(max(end, 2 * len(self._data)), MAX_HEADER_BYTES, self._file_size)
        if end <= wanted:
            self._data += self._read(wanted - len(self._data))
        if end > len(self._data):
            raise cut_short_error(self._path, self._file_size, end)
        return self._data

    def _malformed(self, problem: str) -> ModelLoadError:
        return malformed_error(self._path, problem)
