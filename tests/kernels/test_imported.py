"""Weights that a file brings already quantised: exact when unpacked, and the same bits anywhere."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.programs import WeightFile, chunk, load, relative_error, step_logits
from tests.models.reference import read_matrix, run_program
from tests.support.gguf_model import Blocks, random_blocks, set_scales
from tokenmill import _native
from tokenmill.checkpoint.tensors import GGUF_TYPES, Matrix, Scales
from tokenmill.exceptions import ModelLoadError
from tokenmill.models import ops
from tokenmill.runner.formats import NARROWED
from tools import grids

TARGETS = _native.targets()
UNUSED = ops.Columns(1, 16)
WIDER_BITS = {
    "IQ1_S": 2.19,
    "IQ1_M": 3.32,
    "IQ2_XXS": 3.19,
    "IQ2_XS": 3.32,
    "IQ2_S": 3.32,
    "IQ3_XXS": 4.19,
    "IQ3_S": 4.19,
    "TQ1_0": 2.07,
    "NVFP4": 5,
}


@pytest.fixture(params=[*GGUF_TYPES, *(f"{name}N" for name in sorted(NARROWED))])
def any_type(request, monkeypatch):
    """Each type of a file, as every target then runs it: plain, or narrow."""
    is_narrow = request.param not in GGUF_TYPES
    monkeypatch.setattr(_native, "prefers_narrow", lambda _: is_narrow)
    return request.param[:-1] if is_narrow else request.param


def table_times_head(table, head):
    x = ops.Columns(0, table.inputs)
    program = ops.Embed(x, table), ops.CacheKv(UNUSED, UNUSED, 16), ops.Logits(x, head)
    return ops.Program(program, (x.width, 16))


def unpacked(file, matrix, **options):
    """Each row as the kernels hold it, shown through an identity matrix of exact floats."""
    rows = []
    for first in range(0, matrix.inputs, matrix.outputs):
        identity = np.eye(matrix.outputs, matrix.inputs, first)
        runner = load(table_times_head(matrix, file.store(identity, "F32")), **options)
        rows.append(runner.logits(range(matrix.outputs)))
    return np.hstack(rows)[:, : matrix.inputs]


@pytest.mark.parametrize("target", TARGETS)
def test_unpacked_weights_equal_the_gguf_packages(tmp_path, monkeypatch, target, any_type):
    monkeypatch.setenv("TOKENMILL_KERNELS", target)
    file, blocks = WeightFile(tmp_path, 0), random_blocks(any_type, 70, 512)
    np.testing.assert_array_equal(unpacked(file, file.store_blocks(blocks)), blocks.values())


@pytest.mark.parametrize("dtype", ["F32", "Q5_0", "Q6_K"])
@pytest.mark.parametrize("head_size", [16, 48, 80])
def test_interleaved_heads_are_put_back_in_order(tmp_path, dtype, head_size):
    file, blocks = WeightFile(tmp_path, 0), random_blocks(dtype, 3 * head_size, 256)
    matrix = replace(file.store_blocks(blocks), interleaved_heads=head_size)
    heads = blocks.values().reshape(3, head_size, -1)
    expected = np.hstack([heads[:, 0::2], heads[:, 1::2]]).reshape(3 * head_size, -1)
    np.testing.assert_array_equal(unpacked(file, matrix), expected)


@pytest.mark.parametrize("dtype", ["F32", "Q4_0"])
def test_rows_are_packed_in_a_given_order(tmp_path, dtype):
    file, blocks = WeightFile(tmp_path, 0), random_blocks(dtype, 70, 256)
    order = file.random.permutation(70).astype(np.int32)
    matrix = replace(file.store_blocks(blocks), order=order.tobytes())
    np.testing.assert_array_equal(unpacked(file, matrix), blocks.values()[order])
    for wrong in order[1:], order + 1, order - 1:
        with pytest.raises(ModelLoadError, match="order does not list its rows"):
            unpacked(file, replace(matrix, order=wrong.tobytes()))


@pytest.mark.parametrize(
    ("scale_type", "rows", "columns"), [("F32", 32, 48), ("BF16", 1, 100), ("F16", 70, 100)]
)
def test_fp8_weights_are_their_codes_times_their_scales(tmp_path, scale_type, rows, columns):
    file = WeightFile(tmp_path, 0)
    codes = file.random.choice(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), (70, 100))
    table = file.store(
        file.random.uniform(0.01, 1, (-(-70 // rows), -(-100 // columns))), scale_type
    )
    scales = Scales(file.path, table.offset, scale_type, rows, columns)
    offset = file.append(codes.astype(np.uint8).tobytes())
    matrix = Matrix("fp8", file.path, offset, "F8_E4M3", 70, 100, scales=scales)
    expected = read_matrix(matrix)
    np.testing.assert_array_equal(unpacked(file, matrix, dtype="float32"), expected.astype("f4"))
    assert relative_error(unpacked(file, matrix), expected) < 2**-8


def test_mxfp4_of_safetensors_keeps_its_codes(tmp_path):
    file = WeightFile(tmp_path, 0)
    exponents = file.random.integers(110, 140, (40, 3), np.uint8)
    scales = Scales(file.path, file.append(exponents.tobytes()), "E8M0", 1, 32)
    offset = file.append(file.random.bytes(40 * 48))
    matrix = Matrix("fp4", file.path, offset, "MXFP4_SPLIT", 40, 96, scales=scales)
    np.testing.assert_array_equal(unpacked(file, matrix), read_matrix(matrix))


def test_gemv_and_gemm_give_one_product_on_every_target(tmp_path, monkeypatch, any_type):
    file = WeightFile(tmp_path, 0)
    depth = 608 if GGUF_TYPES[any_type].weights == 32 else 768
    head = file.store_blocks(random_blocks(any_type, 150, depth))
    program, tokens = table_times_head(file.matrix(150, depth, "F32"), head), list(range(40))
    expected = load(program).logits(tokens)
    # Rounding a row to bytes errs by about 1/190.
    assert relative_error(expected, run_program(program, tokens)) < 0.007
    for threads, target in enumerate(TARGETS, start=1):
        monkeypatch.setenv("TOKENMILL_KERNELS", target)
        runner = load(program, threads=threads)
        for count in *range(1, 14), 40:
            logits = step_logits(runner, chunk(tokens, 0, count, [0, 1, 2]))
            np.testing.assert_array_equal(logits, expected[:count])


@pytest.mark.parametrize("fill", [0x00, 0x77, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("dtype", GGUF_TYPES)
def test_sums_do_not_overflow_at_the_extremes(tmp_path, monkeypatch, dtype, fill):
    """Every code is the same byte, and every activation has the largest code or the least."""
    monkeypatch.setattr(_native, "prefers_narrow", lambda _: False)
    file = WeightFile(tmp_path, 0)
    data = np.full((512 // GGUF_TYPES[dtype].weights, GGUF_TYPES[dtype].size), fill, np.uint8)
    set_scales(dtype, data, np.ones((2, len(data))))
    head = file.store_blocks(Blocks(dtype, data.reshape(2, -1)))
    program = table_times_head(file.store(np.ones((2, 256)) * [[1], [-1]], "F32"), head)
    for target in TARGETS:
        monkeypatch.setenv("TOKENMILL_KERNELS", target)
        for tokens in [0, 1], [0, 1] * 15:  # With many rows, a code may be added to a weight.
            np.testing.assert_allclose(
                load(program).logits(tokens), run_program(program, tokens), rtol=1e-5, atol=0.05
            )


def hard_rows(random):
    """Rows that fill a narrow sum: of one sign, of sizes that all round up, and far from 1."""
    even = np.ones((24, 256)) * random.uniform(0.5, 1, (24, 1))
    even[8:, ::16] *= random.uniform(1, 4, (16, 1))
    signs = [np.resize(each, 256) for each in ([1, -1], [1, 1, -1, -1], [1] * 4 + [-1] * 4)]
    rows = np.vstack([even, even[:3] * signs, np.abs(random.normal(size=(5, 256)))])
    return np.vstack([rows, -rows, rows[:2] * 1e-18, rows[:2] * 1e18])


@pytest.mark.parametrize("dtype", sorted(NARROWED))
def test_narrow_sums_do_not_overflow_at_the_extremes(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(_native, "prefers_narrow", lambda _: True)
    file, kind = WeightFile(tmp_path, 0), GGUF_TYPES[dtype]
    fills = np.repeat([0x00, 0x77, 0x7F, 0x80, 0xFF], 256 // kind.weights)
    data = np.repeat(fills.astype(np.uint8)[:, None], kind.size, axis=1)
    set_scales(dtype, data, np.ones((2, len(data))))
    blocks, rows = Blocks(dtype, data.reshape(5, -1)), hard_rows(file.random)
    weights = np.tile(blocks.values(), (14, 1))[: len(rows)]
    head = file.store_blocks(Blocks(dtype, np.tile(blocks.data, (14, 1))[: len(rows)]))
    program, tokens = table_times_head(file.store(rows, "F32"), head), range(len(rows))
    # Four equal inputs have codes of 31 or 32. One wrapped sum would err by 2 / 64 or more.
    allowed = np.abs(rows) @ np.abs(weights).T / 60
    for target in TARGETS:
        monkeypatch.setenv("TOKENMILL_KERNELS", target)
        assert (np.abs(load(program).logits(tokens) - rows @ weights.T) <= allowed).all()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_reaches_every_output(tmp_path, any_type, value):
    file = WeightFile(tmp_path, 0)
    x, out = ops.Columns(0, 256), ops.Columns(2, 256)
    bias = np.zeros(256, np.float32)
    bias[77] = value
    program = (
        ops.Embed(x, file.matrix(32, 256, "F32")),
        ops.CacheKv(UNUSED, UNUSED, 16),
        ops.Linear(x, out, (file.matrix(256, 256, "F32"),), bias),
        ops.Logits(out, file.store_blocks(random_blocks(any_type, 32, 256))),
    )
    assert np.isnan(load(ops.Program(program, (256, 16, 256))).logits([0, 1])).all()


@pytest.mark.parametrize("seed", range(8))
def test_types_mix_freely_within_one_op(tmp_path, seed):
    file = WeightFile(tmp_path, seed)

    def matrix(outputs, inputs):
        dtype = file.random.choice([*GGUF_TYPES, "F32", "F16", "BF16"])
        return file.store_blocks(random_blocks(dtype, outputs, inputs, outputs, inputs**-0.5))

    x, stacked, hidden = ops.Columns(0, 256), ops.Columns(2, 256), ops.Columns(3, 256)
    parts = matrix(48, 256), matrix(16, 256), matrix(112, 256), matrix(80, 256)
    pair = matrix(256, 256), matrix(256, 256)
    program = ops.Program(
        (
            ops.Embed(x, matrix(33, 256), 16.0),
            ops.CacheKv(UNUSED, UNUSED, 16),
            ops.Linear(x, stacked, parts, file.vector(256)),
            ops.Linear(stacked, hidden, pair, file.vector(512), ops.Activation.SILU, gated=True),
            ops.Logits(hidden, matrix(33, 256)),
        ),
        (256, 16, 256, 256),
    )
    tokens, runner = list(range(33)), load(program)
    logits = runner.logits(tokens)
    assert relative_error(logits, run_program(program, tokens)) < 0.02
    np.testing.assert_array_equal(runner.logits(tokens[:1]), logits[:1])


@pytest.mark.parametrize("dtype", GGUF_TYPES)
def test_a_strip_takes_the_room_that_the_docs_say(tmp_path, dtype):
    file, blocks = WeightFile(tmp_path, 0), random_blocks(dtype, 64, 512)
    matrix = file.store_blocks(blocks)
    limit = WIDER_BITS.get(dtype, 0) * 64 * 512 / 8 or 1.06 * blocks.data.nbytes
    assert load(table_times_head(matrix, matrix)).weight_bytes <= limit


def test_every_scale_of_nvfp4_is_exact_and_takes_its_tensors_factor(tmp_path):
    file, blocks = WeightFile(tmp_path, 0), random_blocks("NVFP4", 64, 64)
    blocks.data[:, :4] = np.arange(256).reshape(64, 4)
    matrix = file.store_blocks(blocks)
    np.testing.assert_array_equal(unpacked(file, matrix), blocks.values())

    def times(factor):
        offset = file.append(np.float32(factor).tobytes())
        return unpacked(file, replace(matrix, scales=Scales(file.path, offset, "F32", 64, 64)))

    np.testing.assert_allclose(times(3e-5), blocks.values() * np.float32(3e-5), rtol=2**-22)
    with pytest.raises(ModelLoadError, match="NaN or infinity"):
        times(np.inf)


def test_the_grids_are_the_gguf_packages():
    assert grids.HEADER.read_text() == grids.header()


@pytest.mark.parametrize("dtype", sorted(GGUF_TYPES.keys() - {"NVFP4"}))  # It has no such scale.
def test_a_scale_that_is_not_a_number_is_refused(tmp_path, dtype):
    file, blocks = WeightFile(tmp_path, 0), random_blocks(dtype, 20, 256)
    matrix = file.store_blocks(blocks)
    with file.path.open("r+b") as stored:
        stored.seek(-GGUF_TYPES[dtype].size, 2)
        stored.write(b"\xff" * GGUF_TYPES[dtype].size)
    with pytest.raises(ModelLoadError, match=f"{matrix.name}.*NaN or infinity"):
        load(table_times_head(matrix, matrix))
