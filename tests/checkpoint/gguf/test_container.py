"""The GGUF reader, against the `gguf` package and against damaged files."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from tests.support.fuzz import examples
from tests.support.gguf_model import ALL_TYPES, Blocks, layout_of, random_blocks, write_gguf
from tests.support.refusal import refused
from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.gguf.header import MAX_ARRAY_ITEMS
from tokenmill.exceptions import ModelLoadError

TENSORS = {name: random_blocks(name, 2, 256) for name in ALL_TYPES}
U8, U32, STRING, ARRAY = 0, 4, 8, 9
F32, Q8_0 = 0, 8


def string(text):
    return struct.pack("<Q", len(text)) + text


def entry(key, value_type, value):
    return string(key) + struct.pack("<I", value_type) + value


def array(item_type, count, items=b""):
    return struct.pack("<IQ", item_type, count) + items


def record(name=b"t", shape=(8,), type_id=F32, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset)


def raw_file(entries=(), records=(), version=3, counts=None):
    counts = counts or (len(records), len(entries))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*entries, *records])


def contents(file):
    return {name: (t.dtype, t.shape, t.read(0, t.size)) for name, t in file.tensors.items()}


WRITTEN = {name: (name, (2, 256), blocks.data.tobytes()) for name, blocks in TENSORS.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def shards(path):
    write_gguf(path, "llama", {"a": 1}, TENSORS, split_max_tensors=14, small_first_shard=True)
    return sorted(path.parent.iterdir())


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_tensors_of_every_type_are_found(path, alignment):
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, blocks in TENSORS.items():
        writer.add_tensor(name, blocks.data.view(np.int8), (2, 256), layout_of(name)[0])
    finish(writer)
    assert contents(GGUFFile(path)) == WRITTEN


def test_a_tensor_of_no_dimensions_is_one_number(path):
    path.write_bytes(raw_file(records=[record(shape=())]).ljust(64, b"\0") + struct.pack("<f", 0.5))
    assert contents(GGUFFile(path)) == {"t": ("F32", (1,), struct.pack("<f", 0.5))}


def test_values_of_every_type_are_read(path):
    values = {
        "UINT8": 255,
        "INT8": -128,
        "UINT16": 2**16 - 1,
        "INT16": -(2**15),
        "UINT32": 2**32 - 1,
        "INT32": -(2**31),
        "UINT64": 2**64 - 1,
        "INT64": -(2**63),
        "FLOAT32": 0.25,
        "FLOAT64": 0.1,
        "BOOL": True,
        "STRING": "naïve \0 ▁" * 10_000,  # Longer than the reader's first read.
    }
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in values.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(f"{name}s", [value] * 3, ARRAY, gguf.GGUFValueType[name])
    writer.add_float32("rounded", 0.6)
    finish(writer)
    arrays = {f"{name}s": [value] * 3 for name, value in values.items()}
    others = {"general.architecture": "llama", "rounded": 0.6}
    assert GGUFFile(path).metadata == values | arrays | others


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_version_2_and_a_stray_byte_in_a_name_are_accepted(path):
    path.write_bytes(raw_file([entry(b"general.name", STRING, string(b"caf\xe9"))], version=2))
    assert GGUFFile(path).metadata == {"general.name": "caf\ufffd"}


def test_a_split_model_opens_by_any_shard(shards):
    assert len(shards) == 3
    for shard in shards:
        file = GGUFFile(shard)
        assert (file.path, file.metadata["a"], contents(file)) == (shards[0], 1, WRITTEN)


def test_a_missing_shard(shards):
    shards[2].unlink()
    with refused(str(shards[2]), "No such file"):
        GGUFFile(shards[0])


def test_a_renamed_shard(shards, path):
    shards[0].rename(path)
    with refused("one of 3 shards", "keep their names"):
        GGUFFile(path)


def test_a_shard_in_the_place_of_another(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with refused(f"{shards[2]} is not shard 3 of 3"):
        GGUFFile(shards[0])


@pytest.mark.parametrize(("name", "cause"), [("F32", "appears twice"), ("x", "different models")])
def test_a_shard_of_another_model(shards, name, cause):
    other = {"split.no": 2, "split.count": 3}
    write_gguf(shards[2], "llama", other, {name: np.ones(8)})
    with refused(cause):
        GGUFFile(shards[0])


@pytest.mark.parametrize(
    "kind", [kind for kind in gguf.GGMLQuantizationType if kind.name not in ALL_TYPES]
)
def test_other_types_are_refused_by_name(path, kind):
    data = np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    write_gguf(path, "llama", {}, {"odd": Blocks(kind.name, data)})
    with refused("'odd'", f"type {kind.name},", "Q4_K_M"):
        GGUFFile(path)


def test_a_big_endian_file(path):
    write_gguf(path, "llama", {}, {}, endianess=gguf.GGUFEndian.BIG)
    with refused("big-endian"):
        GGUFFile(path)


DAMAGED = [
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (b"<!DOCTYPE html>", "begins with b'<!DOCTYPE html>"),
    (raw_file(version=1), "version 1"),
    (raw_file(version=4), "version 4"),
    (raw_file(counts=(2**63, 0)), "9,223,372,036,854,775,808 tensors"),
    (raw_file(counts=(0, 2**40)), "metadata keys"),
    (raw_file(counts=(0, 2**16)), "'' appears twice"),
    (raw_file([entry(b"k", STRING, struct.pack("<Q", 2**29))]), "header claims"),
    (raw_file([entry(b"k", ARRAY, array(U8, 2**29))]), "536,870,912 items"),
    (raw_file([entry(b"k", ARRAY, array(STRING, MAX_ARRAY_ITEMS + 1))]), "4,194,305 items"),
    (raw_file([entry(b"k", ARRAY, array(ARRAY, 1) * 5000)]), "array of arrays"),
    (raw_file([entry(b"k", 13, b"")]), "unknown value type 13"),
    (raw_file([entry(b"general.alignment", U32, b"\0\0\0\0")]), "alignment 0"),
    (raw_file([entry(b"general.alignment", STRING, string(b"32"))]), "alignment '32'"),
    (raw_file([entry(b"split.count", ARRAY, array(U8, 0))]), "one of [] shards"),
    (raw_file(records=[record(shape=(1,) * 5)]), "5 dimensions"),
    (raw_file(records=[record(shape=(0, 2**60))]), "is empty"),
    (raw_file(records=[record(shape=(2**63,) * 4)]), "cut short"),
    (raw_file(records=[record(offset=2**63)]), "cut short"),
    (raw_file(records=[record(offset=4)]), "multiple of 32"),
    (raw_file(records=[record(shape=(48, 2), type_id=Q8_0)]), "rows of 48 weights"),
    (raw_file(records=[record(type_id=139)]), "type number 139"),
    (raw_file(records=[record(shape=(9,)), record(b"u", offset=32)]), "'u' overlaps"),
    (raw_file(records=[record(), record(offset=32)]), "'t' appears twice"),
]


@pytest.mark.parametrize(("start", "cause"), DAMAGED, ids=[cause for _, cause in DAMAGED])
def test_an_absurd_file_is_refused_in_little_memory(path, start, cause):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(2**30)  # Large enough that the counts could be true, and sparse.
    tracemalloc.start()
    try:
        with refused(str(path), cause):
            GGUFFile(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture
def small_file(path):
    metadata = {"n": 3, "x": 0.5, "words": ["a", "bc"], "numbers": [1, 2], "general.alignment": 32}
    tensors = {"matrix": random_blocks("Q4_0", 2, 32), "vector": np.ones(8)}
    return write_gguf(path, "llama", metadata, tensors).read_bytes()


def test_a_file_cut_anywhere_is_cut_short(path, small_file):
    for size in range(len(small_file)):
        path.write_bytes(small_file[:size])
        with refused("cut short", f"has {size:,} bytes"):
            GGUFFile(path)


@pytest.mark.fuzz
def test_any_damage_gives_sound_tensors_or_a_clear_error(path, small_file):
    opened = 0
    for seed in range(examples(1000)):
        draw, data = random.Random(seed), bytearray(small_file)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(data))
            number = draw.choice([0, 1, 9, 32, 2**31, 2**64 - 1, draw.getrandbits(8)])
            patch = number.to_bytes(8, "little")[: draw.choice([1, 4, 8])]
            data[at : at + draw.choice([len(patch)] * 4 + [0, 16])] = patch
        path.write_bytes(data)
        try:
            tensors = sorted(GGUFFile(path).tensors.values(), key=lambda tensor: tensor.offset)
        except ModelLoadError as error:
            assert str(error).isprintable() and str(path) in str(error), seed
            continue
        opened += 1
        edges = [edge for t in tensors for edge in (t.offset, t.offset + t.size)] + [len(data)]
        assert edges == sorted(edges), seed
    assert 0 < opened < examples(1000)
