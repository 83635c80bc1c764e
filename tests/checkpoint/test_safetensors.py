import json
import random

import numpy as np
import pytest
import safetensors

from tests.support.fuzz import examples
from tests.support.refusal import refused
from tests.support.safetensors_file import file_bytes, safetensors_bytes
from tokenmill.checkpoint.safetensors import read_header
from tokenmill.checkpoint.safetensors_checkpoint import SafetensorsCheckpoint
from tokenmill.exceptions import ModelLoadError

SOUND = safetensors_bytes({"a": np.ones((2, 3)), "b": np.arange(4), "empty": np.ones((0, 5))})


def entry(start, end, shape=None, dtype="F32"):
    shape = [(end - start) // 4] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_vectors_are_read_exactly(path, dtype):
    values = np.array([0, -1.5, 2**-14, 49152], np.float32)
    path.write_bytes(safetensors_bytes({"first": np.ones(3), "v": values}, dtype))
    vector = SafetensorsCheckpoint("m", [path]).vector("v", 4)
    assert vector.dtype == np.float32 and vector.tolist() == values.tolist()


BAD_FILES = {
    "empty": (b"", "cut short"),
    "Git LFS": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "web page": (b"<!DOCTYPE html><html>Not found</html>", "<!DOCTYPE"),
    "endless header": (b"\xff" * 8 + b"{}", "not with the length of a header"),
    "header past the end": ((10**7).to_bytes(8, "little") + b"{}", "cut short"),
    "not JSON": (file_bytes(b"{'a': 1}"), "not valid JSON"),
    "not UTF-8": (file_bytes(b'{"\xff": 1}'), "not valid JSON"),
    "deep": (file_bytes(b"[" * 100_000), "not valid JSON"),
    "long number": (file_bytes(b'{"a": ' + b"9" * 10_000 + b"}"), "not valid JSON"),
    "not an object": (file_bytes([]), "not a JSON object"),
    "repeated name": (file_bytes(b'{"a": 1, "a": 2}'), "'a' appears twice"),
    "no entry": (file_bytes({"a": None}), "'a' has a bad entry"),
    "no offsets": (file_bytes({"a": {"dtype": "F32", "shape": []}}), "data_offsets"),
    "negative offset": (file_bytes({"a": entry(-4, 0)}), "data_offsets"),
    "huge offset": (file_bytes({"a": entry(0, 2**64, [1])}), "data_offsets"),
    "negative shape": (file_bytes({"a": entry(0, 4, [-1, -1])}, bytes(4)), "shape"),
    "fractional shape": (file_bytes({"a": entry(0, 4, [0.5, 2])}, bytes(4)), "shape"),
    "shape that wraps": (file_bytes({"a": entry(0, 0, [2**62, 4])}), "shape and type need"),
    "wrong size": (file_bytes({"a": entry(0, 8, [3])}, bytes(8)), "has 8 bytes"),
    "backwards": (file_bytes({"a": entry(8, 4, [1])}, bytes(8)), "ends before it starts"),
    "overlap": (file_bytes({"a": entry(0, 8), "b": entry(4, 12)}, bytes(12)), "'b' overlaps"),
    "gap": (file_bytes({"a": entry(0, 4), "b": entry(8, 12)}, bytes(12)), "gap of 4 bytes"),
    "past the end": (file_bytes({"a": entry(0, 2**40)}, bytes(8)), "cut short"),
    "trailing bytes": (SOUND + b"more", "4 bytes follow"),
    "unprintable name": (file_bytes({"\x1b[2J\n\ud800" * 999: entry(4, 8)}), "gap"),
    "unprintable type": (file_bytes({"a": entry(0, 0, dtype="F32\n")}), "dtype"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_fault(path, case):
    contents, cause = BAD_FILES[case]
    path.write_bytes(contents)
    with refused(str(path), cause):
        read_header(path)


def test_a_file_cut_anywhere_is_called_cut(path):
    for size in range(len(SOUND)):
        path.write_bytes(SOUND[:size])
        with refused("cut short"):
            read_header(path)


def test_a_file_cut_after_it_was_indexed(path):
    path.write_bytes(SOUND)
    weights = SafetensorsCheckpoint("m", [path])
    path.write_bytes(SOUND[:-1])
    with refused("cut short"):
        weights.vector("b", 4)


@pytest.mark.fuzz
def test_damaged_headers_are_read_as_the_reference_library_reads_them(path):
    """Whatever it accepts we read alike, and nothing that we accept points outside the file."""
    randomness, accepted = random.Random(0), 0
    for _ in range(examples(1500)):
        damaged = bytearray(SOUND)
        damaged[randomness.randrange(len(SOUND))] = randomness.choice(
            b'0123456789-e.,:"[]{} \0\xff'
        )
        path.write_bytes(damaged)
        try:
            ours = {t.name: (list(t.shape), t.read(0, t.size)) for t in read_header(path)}
        except ModelLoadError:
            ours = None
        try:
            theirs = safetensors.deserialize(bytes(damaged))
        except safetensors.SafetensorError:
            continue
        assert ours == {name: (fields["shape"], fields["data"]) for name, fields in theirs}
        accepted += 1
    assert examples(100) < accepted < examples(1400)


@pytest.mark.fuzz
def test_any_header_gives_tensors_inside_the_file_or_a_clear_error(path):
    tensors = {
        "w": ("F8_E4M3", np.ones((2, 32), np.uint8)),
        "w_scale": np.ones((2, 1)),
        "m_blocks": ("U8", np.ones((2, 1, 16), np.uint8)),
        "m_scales": ("U8", np.ones((2, 1), np.uint8)),
    }
    sound = safetensors_bytes(tensors)
    data_start = 8 + int.from_bytes(sound[:8], "little")
    values = [None, True, -1, 0, 1, 2, 4, 0.5, 2**62, 10**30, "", "F32", "U8", "F8_E4M3", "I64"]
    values += ["\ud800", [], [0], [2], [2, 0], [1, 2], [2, 1, 1], [2**62] * 16, {}, [[]]]
    accepted = 0
    for seed in range(examples(1000)):
        randomness, header = random.Random(seed), json.loads(sound[8:data_start])
        for _ in range(randomness.randint(1, 2)):
            fields = header[randomness.choice(list(tensors))]
            key, value = randomness.choice(list(fields)), randomness.choice(values)
            if isinstance(fields[key], list) and fields[key] and randomness.random() < 0.5:
                value = [value, *fields[key][1:]]
            if key != "data_offsets" or seed % 4 == 0:  # Nearly every change of these is refused.
                fields[key] = value
        size = path.write_bytes(file_bytes(header, sound[data_start:]))
        try:
            matrix = SafetensorsCheckpoint("m", [path]).matrix(randomness.choice("wm"), 2, 32)
        except ModelLoadError as error:
            assert str(error).isprintable(), seed
            continue
        accepted += 1
        assert matrix.offset + 2 * matrix.row_bytes <= matrix.scales.offset < size, seed
    assert accepted > 10
