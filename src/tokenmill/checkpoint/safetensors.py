"""Reads and checks the header of a safetensors file.

The file is an 8-byte length, a JSON header of that length, then the tensors end to end. Native
code reads at the offsets found here, so nothing in the header is taken on trust.
"""

import json
import math
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenmill.checkpoint.messages import (
    LFS_POINTER_START,
    cut_short_error,
    lfs_pointer_error,
    quoted,
    unreadable_error,
)
from tokenmill.checkpoint.stored import StoredTensor
from tokenmill.exceptions import ModelLoadError

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
# Tensors of other types are never computed with, so their sizes go unchecked.
_ELEMENT_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1}
LENGTH_BYTES = 8

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct):
    dtype: Annotated[str, msgspec.Meta(pattern=r"^\w{1,16}\Z")]
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Size, _Size]


def read_header(path: Path) -> list[StoredTensor]:
    """The file's tensors, which are checked to fill the rest of it exactly, with no overlap."""
    try:
        header, file_size = _read_header_bytes(path)
    except OSError as error:
        raise unreadable_error(path, error) from error

    data_start = end = LENGTH_BYTES + len(header)
    tensors = []
    for name, entry in sorted(_parse(path, header).items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        tensor = StoredTensor(
            name, path, entry.dtype, entry.shape, data_start + first, last - first
        )
        if problem := _misplacement(tensor, end):
            raise _malformed(path, f"tensor {quoted(name)} {problem}")
        tensors.append(tensor)
        end += tensor.size
    if end > file_size:
        raise cut_short_error(path, file_size, end)
    if end < file_size:
        raise _malformed(path, f"{file_size - end:,} bytes follow its last tensor")
    return tensors


def _read_header_bytes(path: Path) -> tuple[bytes, int]:
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        opening = file.read(len(LFS_POINTER_START))
        if opening == LFS_POINTER_START.encode():
            raise lfs_pointer_error(path)
        if file_size < LENGTH_BYTES:
            raise cut_short_error(path, file_size, LENGTH_BYTES)
        length = int.from_bytes(opening[:LENGTH_BYTES], "little")
        if length > MAX_HEADER_BYTES:
            raise _malformed(path, f"it begins with {opening!r}, not with the length of a header")
        if LENGTH_BYTES + length > file_size:
            raise cut_short_error(path, file_size, LENGTH_BYTES + length)
        file.seek(LENGTH_BYTES)
        return file.read(length), file_size


def _parse(path: Path, header: bytes) -> dict[str, _Entry]:
    try:
        table = json.loads(header.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _malformed(path, f"its header is not valid JSON ({error})") from error
    if not isinstance(table, dict):
        raise _malformed(path, "its header is not a JSON object")
    table.pop("__metadata__", None)

    entries = {}
    for name, fields in table.items():
        try:
            entries[name] = msgspec.convert(fields, _Entry)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise _malformed(path, f"tensor {quoted(name)} has a bad entry ({error})") from error
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{quoted(key)} appears twice")
    return table


def _misplacement(tensor: StoredTensor, previous_end: int) -> str | None:
    if tensor.size < 0:
        return "ends before it starts"
    if tensor.offset < previous_end:
        return "overlaps another"
    if tensor.offset > previous_end:
        return f"starts after a gap of {tensor.offset - previous_end:,} bytes"
    if tensor.dtype in _ELEMENT_BYTES:
        needed = math.prod(tensor.shape) * _ELEMENT_BYTES[tensor.dtype]
        if tensor.size != needed:
            return f"has {tensor.size:,} bytes, but its shape and type need {needed:,}"
    return None


def _malformed(path: Path, problem: str) -> ModelLoadError:
    return ModelLoadError(f"{path} is not a valid safetensors file: {problem}.")
