"""No weight that a model runs on can change without its fingerprints changing."""

import contextlib

import pytest

from tests.models.cases import CASES
from tests.models.conftest import save_random_model
from tokenmill import EngineArgs
from tokenmill.checkpoint.source import ModelSource
from tokenmill.loading import load_model
from tokenmill.loading.fingerprint import cache_fingerprint


def fingerprints(folder):
    args = EngineArgs(str(folder), skip_tokenizer_init=True, threads=1, max_model_len=32)
    with contextlib.closing(load_model(args)) as model:
        return {model.info.fingerprint, cache_fingerprint(model.runner)}


@pytest.mark.parametrize("case", ["gpt-oss", "lfm2-moe", "qwen3.5-moe", "gemma4-moe", "gpt2"])
def test_each_kind_of_tensor_counts(tmp_path, case):
    folder = save_random_model(tmp_path, CASES[case], "bfloat16", length=2).folder
    tensors = ModelSource(folder).weights().tensors.values()
    kinds = {"".join(filter(str.isalpha, tensor.name)): tensor for tensor in tensors}
    seen = fingerprints(folder)
    for tensor in kinds.values():
        data = bytearray(tensor.path.read_bytes())
        data[tensor.offset + 1] ^= 0x81  # In bfloat16, the sign and a bit of the exponent.
        tensor.path.write_bytes(data)
        changed = fingerprints(folder)
        assert seen.isdisjoint(changed), tensor.name
        seen |= changed
