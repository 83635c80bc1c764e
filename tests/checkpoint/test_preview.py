"""A model that cannot run or fit is refused from its headers, before its download."""

import pytest

from tests.support.gguf_model import write_gguf, write_tiny_llama
from tests.support.refusal import refused
from tokenmill import LLM
from tokenmill.loading.budget import WORKING_BYTES
from tokenmill.runner import host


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
    available = WORKING_BYTES + file.stat().st_size // 2
    monkeypatch.setattr(host, "available_memory", lambda: available)
    load = publish(file)
    with refused("The model needs", "is available"):
        load()
