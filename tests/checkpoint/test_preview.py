"""A model that cannot run or fit is refused from its headers, before its download."""

import pytest

from tests.support.gguf_model import write_gguf, write_tiny_llama
from tests.support.refusal import refused
from tokenmill import LLM
from tokenmill.runner import runtime
from tokenmill.runner.sizing import WORKING_BYTES


@pytest.fixture
def publish(hub, tmp_path):
    def publish(file):
        hub.publish("mill/gguf", {"model-Q8_0.gguf": file.read_bytes()})
        return lambda: LLM("mill/gguf", download_dir=str(tmp_path / "cache"))

    yield publish
    assert hub.range_bytes and hub.downloads == []


def test_an_unknown_architecture(publish, tmp_path):
    load = publish(write_gguf(tmp_path / "model.gguf", "mamba", {}, {}))
    with refused("mill/gguf", "'mamba' is not supported"):
        load()


def test_a_model_that_is_too_large(publish, tmp_path, monkeypatch):
    file = write_tiny_llama(tmp_path / "model.gguf", ["Q8_0"])
    budget = runtime.MemoryBudget(available=WORKING_BYTES + file.stat().st_size // 2, promised=0)
    monkeypatch.setattr(runtime, "memory_budget", lambda: budget)
    load = publish(file)
    with refused("The model needs", "is available"):
        load()
