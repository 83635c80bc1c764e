"""Which quantised files int8 and int4 convert, and what they make of them."""

import contextlib

import numpy as np
import pytest

from tests.kernels.programs import WeightFile, load
from tests.kernels.test_imported import table_times_head
from tests.support import gguf_model
from tests.support.gguf_model import Blocks, random_blocks
from tokenmill import EngineArgs
from tokenmill.checkpoint.tensors import FLOAT_TYPES, GGUF_TYPES
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading import load_model
from tokenmill.loading.fit import _advice
from tokenmill.runner.runtime import plan_weights

MIXED = ["Q8_0", "F16", "Q8_0", "F16", "BF16", *["Q8_0"] * 11]  # Q, K and V share a matrix.


@pytest.mark.parametrize("types", [["Q8_0"], MIXED], ids=["pure", "mixed"])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_q8_0_becomes_what_its_values_would_in_float32(tmp_path, quantization, types):
    stored = gguf_model.llama_tensors(types)
    widened = {name: it.values() if isinstance(it, Blocks) else it for name, it in stored.items()}
    metadata = gguf_model.LLAMA_SETTINGS | gguf_model.byte_vocabulary()
    results = []
    for name, tensors in ("stored", stored), ("widened", widened):
        path = gguf_model.write_gguf(tmp_path / f"{name}.gguf", "llama", metadata, tensors)
        args = EngineArgs(str(path), quantization=quantization, threads=1, max_model_len=64)
        with contextlib.closing(load_model(args)) as model:
            runner = model.runner
            assert runner.weight_format == quantization
            results.append((runner.weight_bytes, runner.logits(range(40)).tobytes()))
    assert results[0] == results[1]


def test_rows_of_half_a_group_are_padded(tmp_path):
    file, blocks = WeightFile(tmp_path, 0), random_blocks("Q8_0", 40, 96)
    found, expected = (
        load(table_times_head(matrix, matrix), quantization="int8", threads=1).logits(range(40))
        for matrix in (file.store_blocks(blocks), file.store(blocks.values(), "F32"))
    )
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_damaged_scale_is_refused(tmp_path, scale):
    blocks = random_blocks("Q8_0", 32, 64)
    matrix = WeightFile(tmp_path, 0).store_blocks(blocks)
    with matrix.path.open("r+b") as stored:
        stored.seek(matrix.offset + blocks.data.size - GGUF_TYPES["Q8_0"].size)
        stored.write(np.float16(scale).tobytes())
    with pytest.raises(ModelLoadError, match=f"{matrix.name}.*NaN or infinity"):
        load(table_times_head(matrix, matrix), quantization="int8")


@pytest.mark.parametrize("dtype", sorted(GGUF_TYPES.keys() - {"Q8_0", *FLOAT_TYPES}))
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_every_other_type_is_refused_by_name(tmp_path, quantization, dtype):
    file = WeightFile(tmp_path, 0)
    table, head = (file.store_blocks(random_blocks(it, 32, 256)) for it in ("Q8_0", dtype))
    with pytest.raises(ModelLoadError, match=f"{head.name}.*as {dtype}, and {quantization}"):
        load(table_times_head(table, head), quantization=quantization)


@pytest.mark.parametrize(("dtype", "is_advised"), [("Q8_0", True), ("Q6_K", False)])
def test_a_file_that_does_not_fit_is_advised_only_what_would_work(tmp_path, dtype, is_advised):
    matrix = WeightFile(tmp_path, 0).store_blocks(random_blocks(dtype, 64, 256))
    program = table_times_head(matrix, matrix)
    advice = _advice(program, plan_weights(program, "auto", None).num_bytes - 1, {})
    assert ("would fit with quantization int8" in advice) == is_advised
