"""Advice is followed here, so a form that it names must really fit."""

import re

import pytest

from tests.support.gguf_model import write_tiny_llama
from tests.support.tiny_model import SMALLEST_CONFIG, write_llama
from tokenmill.checkpoint.source import ModelSource
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading.budget import WORKING_BYTES
from tokenmill.loading.fit import RunnerOptions, fit
from tokenmill.models import open_model
from tokenmill.runner import host

KIB = 2**10


@pytest.fixture
def fit_in(monkeypatch):
    def fit_in(spare, path, gguf_sizes=None, **options):
        monkeypatch.setattr(host, "available_memory", lambda: WORKING_BYTES + spare)
        options = RunnerOptions(max_model_len=64, memory_share=1, **options)
        return fit(open_model(ModelSource(path)).record(64), options, gguf_sizes)

    return fit_in


def test_the_advice_names_exactly_the_formats_that_fit(tmp_path, fit_in):
    folder, seen = write_llama(tmp_path, SMALLEST_CONFIG), set()

    def fits(spare, quantization):
        try:
            return bool(fit_in(spare, folder, quantization=quantization))
        except ModelLoadError:
            return False

    for spare in range(100 * KIB, 420 * KIB, 20 * KIB):
        with pytest.raises(ModelLoadError) as caught:
            fit_in(spare, folder)
        named = tuple(re.findall(r"quantization (int\d) \(", str(caught.value)))
        assert named == tuple(name for name in ("int8", "int4") if fits(spare, name))
        seen.add(named)
    assert seen == {(), ("int4",), ("int8", "int4")}


def test_a_quantised_file_is_told_of_smaller_ones(tmp_path, fit_in):
    path = write_tiny_llama(tmp_path / "model.gguf", ["Q8_0"])
    sizes = {"Q2_K": 400 * KIB, "Q4_0": 700 * KIB, "Q6_K": 1000 * KIB}
    advice = r"fit with quantization int4 \(.*\) or the Q4_0 file \(.*\) or the Q2_K file"
    with pytest.raises(ModelLoadError, match=advice):
        fit_in(1000 * KIB, path, sizes)
    with pytest.raises(ModelLoadError, match=r"Even the Q2_K file is too large; a GGUF file of"):
        fit_in(400 * KIB, path, sizes)
    with pytest.raises(ModelLoadError, match=r"int4 is too large; a GGUF file of up to 0\.4 MiB "):
        fit_in(500 * KIB, path)
    with pytest.raises(ModelLoadError, match=r"would fit with quantization int4 \(.*\)\.$"):
        fit_in(1000 * KIB, path)


def test_the_weights_are_not_blamed_for_a_cache_that_was_set_too_small(tmp_path, fit_in):
    with pytest.raises(ModelLoadError, match=r"raise kv_cache_memory_bytes\.$"):
        fit_in(2**30, write_llama(tmp_path, SMALLEST_CONFIG), num_blocks=1)
