"""Models that come and go, over real sockets and on the real kernels."""

import contextlib
import dataclasses
import gc
import random
import shutil
import threading
import time
import weakref

import pytest

from tests.server.replies import GREEDY, answer
from tests.support import sounds
from tests.support.gguf_model import write_tiny_llama
from tests.support.http_client import RESPONSES, Client, wait_until
from tests.support.live_server import server_process
from tests.support.steered_runner import PATIENCE_SECONDS, SteeredRunner
from tests.support.stores import put_in_cache, put_in_store
from tests.support.tiny_model import with_infill_tokens, write_adapter
from tests.support.tiny_seer import as_url, image_part, photo, png
from tests.support.tiny_whisper import write_whisper
from tokenmill.checkpoint.hub import HubClient
from tokenmill.config import AsyncEngineArgs
from tokenmill.exceptions import ModelLoadError
from tokenmill.runner import host
from tokenmill.server.http.listener import claim_port
from tokenmill.server.loading import ModelOptions
from tokenmill.server.serve import Hosting, Server
from tokenmill.server.settings import ServerSettings
from tokenmill.server.shelf import keeper
from tokenmill.server.shelf.stocking import Stock, open_shelf

SETTINGS = ServerSettings(enable_prompt_tokens_details=True, allows_lora_updates=True)
A, B, C = "me/m:Q8_0", "me/m:Q6_K", "mill:latest"
FOR_ONE, FOR_TWO = (160 + 40) << 20, (160 + 72) << 20  # The server takes 160 MiB itself.


@pytest.fixture
def cache(tmp_path, small_models, monkeypatch):
    monkeypatch.setattr(HubClient, "_api", lambda *_: pytest.fail("It asked the Hub."))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    first, second = small_models["tiny"], small_models["second 100%"]
    put_in_cache(tmp_path / "hub", "me/m", {"m-Q8_0.gguf": first, "m-Q6_K.gguf": second})
    put_in_store(tmp_path / "ollama", "registry.ollama.ai/library/mill/latest", model=first)
    return tmp_path / "hub"


class Shop(Client):
    def loaded(self):
        return {it["name"] for it in self.states() if it["state"] == "loaded"}

    def states(self):
        return self.get("/shelf").json()["models"]

    def ask(self, model, **fields):
        fields = {"max_tokens": 6, "logprobs": 1, **GREEDY, **fields}
        return self.complete("the mill", model=model, **fields)

    def wait_until_empty(self):
        wait_until(lambda: not self.states(), "all to be unloaded")


@pytest.fixture
def start(cache, monkeypatch):
    """The result has the runner of each model's latest load, which a test can steer."""
    runners, real_load = {}, keeper.load

    def load(plan):
        model = real_load(plan)
        runner = runners[plan.args.model_name] = SteeredRunner(model.runner)
        return dataclasses.replace(model, runner=runner)

    monkeypatch.setattr(keeper, "load", load)

    @contextlib.contextmanager
    def running(max_memory=4 << 30, keep_alive=300, models=(), **options):
        args = AsyncEngineArgs("-", download_dir=str(cache), threads=1, **options)
        downloaded = None if models else ModelOptions(args, SETTINGS, keep_alive)
        shelf = open_shelf(Stock(models=models, downloaded=downloaded, max_memory=max_memory))
        server = Server(shelf, SETTINGS, Hosting(shutdown_timeout=0))
        with claim_port("127.0.0.1", 0) as listener:
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            wait_until(lambda: server.started, "the server")
            shop = Shop(listener.getsockname()[1])
            shop.shelf, shop.runners, shop.server = shelf, runners, server
            try:
                yield shop
            finally:
                for runner in runners.values():
                    runner.release()
                server.should_exit = True
                thread.join(PATIENCE_SECONDS)
        assert not thread.is_alive()

    with contextlib.ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(running(*args, **options))


def named(path, name, keep_alive, **options):
    args = AsyncEngineArgs(path, served_model_name=name, threads=1, **options)
    return ModelOptions(args, SETTINGS, keep_alive)


def test_looking_loads_nothing_and_a_name_is_never_a_path_or_a_download(start, small_models):
    shop = start()
    assert [card["id"] for card in shop.get("/v1/models").json()["data"]] == [B, A, C]
    for path in "/health", "/metrics", "/load", "/page/status", f"/v1/models/{A}":
        assert shop.get(path).status == 200
    for name in str(small_models["tiny"]), "me/m:Q4_0", "me/other", "../hub":
        assert "does not exist" in shop.ask(name).error(404)["message"]
    assert "Name one of" in shop.ask(None).error()["message"]
    assert (
        "cannot embed" in shop.post("/v1/embeddings", {"model": A, "input": "a"}).error()["message"]
    )
    assert not shop.states() and not shop.runners


def test_the_one_unused_for_longest_leaves(start):
    shop = start(FOR_TWO)
    for name in A, B, A, "MILL":
        assert shop.ask(name).json()["model"] == (C if name == "MILL" else name)
    assert shop.loaded() == {A, C}
    status = shop.get("/shelf").json()
    assert sum(it["max_bytes"] for it in status["models"]) == status["used_bytes"]
    assert all(0 < it["expires_at"] - time.time() <= 300 for it in status["models"])


def test_an_answer_is_the_same_whatever_is_or_was_loaded(start, monkeypatch):
    shop = start(FOR_TWO)

    def result():
        call = shop.ask(A)
        return answer(call), call.json()["system_fingerprint"], shop.get(f"/v1/models/{A}").json()

    listed = shop.get(f"/v1/models/{A}").json()
    first = result()
    assert shop.ask(B).json() and shop.ask(C).json() and A not in shop.loaded()
    monkeypatch.setattr(host, "available_memory", lambda: 280 << 20)  # Other programs took it.
    assert result() == first and first[2] == listed
    assert shop.loaded() == {A}


def test_unseeded_answers_differ_between_loads_and_totals_go_on(start):
    shop = start(keep_alive=0)
    texts = set()
    for _ in range(3):
        texts.add(answer(shop.ask(A, temperature=2))["text"])
        shop.wait_until_empty()
    metrics = shop.metrics()
    assert len(texts) == metrics["tokenmill:model_loads_total"] == 3
    assert metrics["vllm:generation_tokens_total"] == 18 and not metrics["tokenmill:model_loaded"]
    assert metrics["vllm:time_to_first_token_seconds_count"] == 3


def test_a_busy_model_drains_and_those_who_leave_are_forgotten(start):
    shop = start(FOR_ONE)
    expected = answer(shop.ask(A))
    shop.runners[A].hold()
    open_call = shop.ask(A)
    shop.runners[A].wait_for_step()
    other, leaver = shop.ask(B), shop.ask(C)
    wait_until(lambda: [it["state"] for it in shop.states()].count("waiting") == 2, "the line")
    later = shop.ask(A)
    wait_until(lambda: shop.metrics()["tokenmill:requests_awaiting_model"] == 3, "the third")
    leaver.close()
    wait_until(lambda: len(shop.states()) == 2, "its plan to be dropped")
    shop.runners[A].release()
    assert answer(open_call) == answer(later) == expected != answer(other)
    assert C not in shop.runners and shop.loaded() == {A}


def test_a_crowd_with_disconnects_gets_its_answers_and_leaves_nothing(start):
    shop, rng = start(FOR_TWO, keep_alive=0.05), random.Random(0)
    alone = {name: answer(shop.ask(name)) for name in (A, B, C)}
    for _ in range(2):
        calls = [(name, shop.ask(name, stream=True)) for name in rng.choices([A, B, C], k=12)]
        for _, call in calls[::3]:
            call.close()
        assert all(answer(call) == alone[name] for name, call in calls[1::3] + calls[2::3])
    shop.wait_until_empty()
    wait_until(lambda: shop.get("/load").json() == {"server_load": 0}, "no open request")


def test_nothing_keeps_an_unloaded_model_alive(start):
    shop = start()
    assert shop.post(RESPONSES, {"model": A, "input": "Hi", "max_output_tokens": 4}).json()
    assert shop.chat("Hi", model=A, max_tokens=4, response_format={"type": "json_object"}).json()
    assert shop.get("/page/status").json() and shop.metrics()
    slot = shop.shelf.offer(A).slot
    llm = slot.model.llm
    parts = [weakref.ref(it) for it in (llm, llm.get_tokenizer(), shop.runners.pop(A))]
    del llm
    shop.shelf.keeper.dismiss(slot)
    shop.wait_until_empty()
    wait_until(lambda: gc.collect() >= 0 and not any(it() for it in parts), "its parts to be freed")


def test_an_unloaded_model_leaves_no_worker(start, monkeypatch):
    monkeypatch.setattr("tokenmill.api.workers._IDLE_SECONDS", 3600)
    shop = start()
    assert shop.ask(A).json()
    slot = shop.shelf.offer(A).slot
    threads = [it for pool in slot.model.llm.workers._pools.values() for it in pool._threads]
    assert any(it() for it in threads)
    shop.shelf.keeper.dismiss(slot)
    wait_until(lambda: not any(it() for it in threads), "its workers to end")


def test_one_models_failure_leaves_the_others_up(start, cache):
    shop = start(FOR_TWO)
    expected = answer(shop.ask(A))
    shop.runners[A].failure = RuntimeError("planted")
    assert shop.ask(A).error(503) and shop.get("/health").status == 200
    assert answer(shop.ask(A)) == expected
    real_plan = (slot := shop.shelf.offer(B).slot).plan
    slot.plan = lambda: 1 / 0
    assert "did not load" in shop.ask(B).error(500)["message"]
    slot.plan = real_plan
    assert shop.ask(B).json() and shop.loaded() == {A, B}


def test_of_several_that_stay_one_that_fails_is_loaded_again(start, small_models):
    shop = start(None, models=[named(small_models["tiny"], name, None) for name in "ab"])
    call = shop.ask("a")
    expected = answer(call), call.json()["system_fingerprint"]
    shop.shelf.offer("a").slot.model.close()  # Its next step fails.
    assert shop.ask("a").status >= 500 and shop.ask("b").json()
    call = shop.ask("a")
    assert (answer(call), call.json()["system_fingerprint"]) == expected


def test_a_model_that_cannot_fit_is_refused_and_evicts_none(start, cache, tiny_folder):
    put_in_cache(cache, "me/wide", tiny_folder)
    shop = start(FOR_ONE)
    assert shop.ask(A).json()
    assert "raise --max-memory" in shop.ask("me/wide").error(500)["message"]
    assert shop.loaded() == {A}
    with pytest.raises(ModelLoadError, match="Raise --max-memory"):
        start(100 << 20)


def test_models_are_added_changed_and_removed_while_it_runs(start, cache, small_models):
    shop = start()
    first, second = answer(shop.ask(A)), answer(shop.ask(B))
    snapshot = put_in_cache(cache, "me/new", {"new-Q8_0.gguf": small_models["tiny"]})
    assert answer(shop.ask("me/new")) == first
    shutil.copyfile(small_models["second 100%"], snapshot / "new-Q8_0.gguf")
    wait_until(lambda: answer(shop.ask("me/new")) == second, "the new weights")
    shutil.rmtree(snapshot)
    assert len(shop.get("/v1/models").json()["data"]) == 3 and shop.ask("me/new").error(404)
    wait_until(lambda: len(shop.states()) == 2, "it to be unloaded")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quantization": "int4"}, {"F16": "int4", "Q8_0": "int4", "Q4_0": "q4_0"}),
        ({"dtype": "float32"}, {"F16": "f16", "Q8_0": "q8_0", "Q4_0": "q4_0"}),
    ],
)
def test_a_format_is_made_of_each_file_that_allows_it(
    start, cache, tmp_path, caplog, options, expected
):
    files = {f"n-{it}.gguf": write_tiny_llama(tmp_path / f"{it}.gguf", [it]) for it in expected}
    put_in_cache(cache, "me/n", files)
    shop = start(**options)
    for dtype, weight_format in expected.items():
        assert answer(shop.ask(f"me/n:{dtype}"))
        assert shop.runners[f"me/n:{dtype}"].weight_format == weight_format
    told = {it.split()[0] for it in caplog.messages if "without --quantization int4" in it}
    assert told == ({"me/n:Q4_0"} if "quantization" in options else set())


def test_a_conversation_resumes_from_disk_after_an_unload(start, tmp_path):
    shop = start(keep_alive=0, kv_cache_dir=str(tmp_path / "kv"))
    body = {"model": A, "input": "the mill " * 20, "max_output_tokens": 4, "temperature": 0}
    first = shop.post(RESPONSES, body).json()
    shop.wait_until_empty()
    second = shop.post(RESPONSES, body | {"input": "Go on", "previous_response_id": first["id"]})
    cached = second.json()["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached > first["usage"]["input_tokens"] - 32 > 32


def test_every_kind_of_route_loads_its_model(start, cache, small_models, tiny_folder, seer_folder):
    for name in "embedder", "reranker", "classifier":
        put_in_cache(cache, f"me/{name}", small_models[name])
    put_in_cache(cache, "me/coder", with_infill_tokens(tiny_folder, cache.parent / "coder"))
    put_in_cache(cache, "me/ear", write_whisper(cache.parent / "ear"))
    put_in_cache(cache, "me/eye", seer_folder)
    shop = start(512 << 20, keep_alive=0, max_model_len=2048)  # Too little for the usual caches.
    says = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    picture = [{"role": "user", "content": [image_part(as_url(png(photo())))]}]
    for path, body in {
        "/v1/embeddings": {"input": "a"},
        "/v1/rerank": {"model": "me/reranker", "query": "a", "documents": ["b"]},
        "/classify": {"model": "me/classifier", "input": "a"},
        "/infill": {"model": "me/coder", "input_prefix": "a", "input_suffix": "b", "n_predict": 2},
        "/tokenize": {"model": A, "prompt": "a"},
        "/detokenize": {"model": B, "tokens": [9]},
        "/v1/messages": {"model": C, **says},
        "/v1/chat/completions": {"model": "me/eye", **says, "messages": picture},
    }.items():
        assert shop.post(path, body).json(), path
    form = sounds.form(sounds.wav(sounds.tone(1)), model="me/ear", language="en", temperature=0)
    assert "text" in shop.post("/v1/audio/transcriptions", *form).json()
    shop.wait_until_empty()
    assert len(shop.runners) == 9


def test_adapters_outlive_their_models_unloading(start, tiny_folder, tmp_path):
    modules = [f"first={write_adapter(tmp_path / 'first')}"]
    shop = start(models=[named(tiny_folder, "base", 0, enable_lora=True, lora_modules=modules)])
    added = {"lora_name": "second", "lora_path": str(write_adapter(tmp_path / "second", seed=1))}
    assert not shop.states() and shop.post("/v1/load_lora_adapter", added).status == 200
    before = answer(shop.ask("second"))
    shop.wait_until_empty()
    write_adapter(tmp_path / "first", seed=2)
    assert "have changed" in shop.ask("first").error(500)["message"]
    assert answer(shop.ask("second")) == before


def test_a_shutdown_answers_those_who_wait(start):
    shop = start(FOR_ONE)
    assert shop.ask(A).json()
    shop.runners[A].hold()
    running = shop.ask(A)
    shop.runners[A].wait_for_step()
    waiting = shop.ask(B)
    wait_until(lambda: len(shop.states()) == 2, "the line")
    shop.server.should_exit = True
    assert "shutting down" in waiting.error(503)["message"]
    shop.runners[A].release()
    assert running.error(503)


def test_the_command_mixes_named_and_downloaded_models(cache, small_models, tmp_path):
    (config := tmp_path / "models.yaml").write_text(
        f"models:\n- mill\n- {{model: {small_models['embedder']}, keep-alive: 0s}}"
    )
    words = "--config", config, "--all-models", "--download-dir", cache, "--threads", 1
    with server_process(*words, "--keep-alive", -1) as server:
        shop = Shop(server.port)
        assert shop.post("/v1/embeddings", {"input": "a"}).json()
        assert answer(shop.ask(A)) == answer(shop.ask(None)) == answer(shop.ask("library/mill"))
        wait_until(lambda: len(shop.states()) == 2, "the embedder to leave")
        states = [(it["name"], it["stays"], it["expires_at"]) for it in shop.states()]
        assert states == [("mill", True, None), (A, False, None)]
        server.process.terminate()
        assert server.exit_status() == 0
