"""/api/pull and /api/delete, against a mock of the Hub."""

import threading

import ollama
import pytest

from tests.checkpoint.conftest import hub  # noqa: F401
from tests.server.shelf import test_serving
from tests.server.shelf.test_serving import start  # noqa: F401
from tests.support.http_client import wait_until
from tests.support.steered_runner import PATIENCE_SECONDS
from tests.support.stores import put_in_store
from tokenmill.exceptions import TokenmillError
from tokenmill.loading.pulling import Progress
from tokenmill.server.apis.ollama import management
from tokenmill.server.settings import ServerSettings

# ruff: noqa: F811

NAME = "hf.co/mill/tiny-GGUF:Q8_0"


@pytest.fixture
def cache(tmp_path, small_models, monkeypatch):
    monkeypatch.setattr(test_serving, "SETTINGS", ServerSettings(enable_pull_and_delete=True))
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    put_in_store(store, "registry.ollama.ai/library/mill/latest", model=small_models["tiny"])
    return tmp_path / "cache"


def test_a_model_is_pulled_used_and_deleted(hub, start, cache, small_models):
    hub.publish("mill/tiny-GGUF", {"tiny-Q8_0.gguf": small_models["tiny"].read_bytes()})
    with ollama.Client(start(max_model_len=256).url) as client:
        *progress, last = client.pull(NAME, stream=True)
        assert last.status == "success"
        assert progress[-1].completed == progress[-1].total == small_models["tiny"].stat().st_size
        assert client.pull(NAME).status == "success"
        assert client.generate(NAME, "a", options={"num_predict": 1}).eval_count == 1
        assert client.delete(NAME).status == "success"
        assert [it.model for it in client.list().models] == ["mill:latest"]
        assert not list(cache.rglob("*.gguf"))
        for call, cause in [
            (lambda: client.delete(NAME), "not found"),
            (lambda: client.delete("mill"), "only reads"),
            (lambda: client.pull("llama3"), "Hugging Face alone"),
            (lambda: client.pull(str(cache)), "Hugging Face alone"),
            (lambda: client.pull("mill/none"), "mill/none"),
            (lambda: list(client.pull("mill/none", stream=True)), "mill/none"),
        ]:
            with pytest.raises(ollama.ResponseError, match=cause):
                call()


def test_a_file_is_pulled_though_the_servers_quantization_cannot_apply(hub, start, small_models):
    hub.publish("mill/tiny-GGUF", {"tiny-Q8_0.gguf": small_models["tiny"].read_bytes()})
    with ollama.Client(start(max_model_len=256, quantization="int8").url) as client:
        assert client.pull(NAME).status == "success"
        assert client.generate(NAME, "a", options={"num_predict": 1}).eval_count == 1


def test_a_pull_ends_when_its_client_leaves(start, monkeypatch):
    began, ended = threading.Semaphore(0), threading.Semaphore(0)

    def endless(_args, report):
        began.release()
        try:
            wait_until(lambda: report(Progress("weights", 1, 2)), "the client to leave")
        except TokenmillError:
            ended.release()
            raise

    monkeypatch.setattr(management, "pull", endless)
    shop = start()
    for is_streamed in True, False:
        call = shop.post("/api/pull", {"model": NAME, "stream": is_streamed})
        assert began.acquire(timeout=PATIENCE_SECONDS)
        call.close()
        assert ended.acquire(timeout=PATIENCE_SECONDS)
