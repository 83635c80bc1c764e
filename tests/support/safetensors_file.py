"""Writes safetensors files, sound or not, with NumPy alone."""

import json

import numpy as np


def stored_bytes(values, dtype):
    values = np.ascontiguousarray(values, np.float32)
    if dtype == "BF16":
        return (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype({"F16": "<f2", "F32": "<f4", "I8": "i1", "I64": "<i8"}[dtype]).tobytes()


def file_bytes(header, data=b""):
    """`header` is an object to write as JSON, or bytes to write as they are."""
    if not isinstance(header, bytes):
        header = json.dumps(header).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data


def safetensors_bytes(tensors, dtype="BF16"):
    """A tensor may be a pair of its own type and its values. Arrays of uint8 go in unchanged."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        kind, values = values if isinstance(values, tuple) else (dtype, values)
        data += values.tobytes() if values.dtype == np.uint8 else stored_bytes(values, kind)
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [start, len(data)]}
    return file_bytes(header, bytes(data))


def sharded_files(tensors, count=2):
    """The contents of `count` shards and of their index, by file name."""
    shards = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    weight_map = {name: shards[index % count] for index, name in enumerate(tensors)}
    files = {
        shard: safetensors_bytes({n: v for n, v in tensors.items() if weight_map[n] == shard})
        for shard in shards
    }
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}
