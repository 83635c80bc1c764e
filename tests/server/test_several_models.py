"""Several models on one port: which one answers, and that they leave each other alone."""

import logging
import random
from collections import Counter

import pytest

from tests.server.replies import GREEDY, answer, answers
from tests.support.http_client import CHAT, COMPLETIONS, MESSAGES, RESPONSES, wait_until
from tests.support.live_server import live_server, server_process
from tests.support.small_models import load_small
from tokenmill.config import AsyncEngineArgs
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading.budget import WORKING_BYTES
from tokenmill.runner import host, runner
from tokenmill.server.loading import ModelOptions, load_models
from tokenmill.server.page.routes import STATUS_PATH
from tokenmill.server.settings import ServerSettings

SECOND = "second 100%"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
GENERATING = {
    CHAT: HI,
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: HI,
}
PAIR = {"query": "a", "queries": "a", "documents": ["b"]}


@pytest.mark.parametrize("path", GENERATING)
def test_model_picks_the_engine(several, path):
    for name in ("tiny", SECOND):
        before = {each: runner.num_steps for each, runner in several.runners.items()}
        assert several.post(path, GENERATING[path] | {"model": name}).json()["model"] == name
        assert [n for n, runner in several.runners.items() if runner.num_steps > before[n]] == [
            name
        ]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (CHAT, HI, "tiny"),
        ("/v1/embeddings", {"input": "a"}, "embedder"),
        ("/pooling", {"input": "a", "task": "classify"}, "classifier"),
        ("/classify", {"input": "a"}, "classifier"),
        ("/v1/rerank", PAIR, "reranker"),
        ("/score", PAIR, "reranker"),
    ],
)
def test_without_a_name_the_first_that_suits_answers(several, path, body, expected):
    assert several.post(path, body).json()["model"] == expected


@pytest.mark.parametrize(
    ("path", "body", "name", "words"),
    [
        (CHAT, HI, "embedder", f"cannot generate text. Use `tiny`, `{SECOND}`."),
        ("/v1/embeddings", {"input": "a"}, "tiny", "cannot embed texts. Use `embedder`."),
        ("/v1/embeddings", {"input": "a"}, "reranker", "cannot embed texts"),
        ("/classify", {"input": "a"}, "embedder", "cannot classify texts"),
        ("/v1/rerank", PAIR, "classifier", "Use `reranker`, `embedder`."),
    ],
)
def test_the_wrong_kind_of_model_is_refused(several, path, body, name, words):
    error = several.post(path, body | {"model": name}).error()
    assert error["param"] == "model" and words in error["message"]


def test_a_server_says_when_it_has_no_model_of_the_kind(server):
    assert (
        "has no model that can" in server.post("/v1/embeddings", {"input": "a"}).error()["message"]
    )


def test_every_route_that_describes_the_server_knows_them_all(several, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    names = list(several.engines)
    kinds = ["generator", "generator", "embedder", "reranker", "classifier"]
    cards = several.get("/v1/models").json()["data"]
    assert [(card["id"], card["kind"]) for card in cards] == list(zip(names, kinds, strict=True))
    assert several.get("/v1/models/embedder").json() == cards[2]
    assert [status["model"] for status in several.get(STATUS_PATH).json()] == names
    assert all(f"`{name}`" in several.chat("Hi", model="x").error(404)["message"] for name in names)
    for name in ("tiny", "embedder"):
        tokens = several.post("/tokenize", {"model": name, "prompt": "the mill"}).json()["tokens"]
        assert tokens == several.engines[name].get_tokenizer().encode("the mill")

    several.runners[SECOND].hold()
    call = several.chat("Hi " * 20, model=SECOND, max_tokens=1)
    several.runners[SECOND].wait_for_step()
    assert several.get("/load").json() == {"server_load": 1}
    live = {
        s.labels["model_name"]: s.value
        for s in several.samples()
        if s.name.endswith("live_requests")
    }
    assert live == dict.fromkeys(names, 0) | {SECOND: 1}
    lines = several.get("/metrics").body.splitlines()
    assert max(Counter(line for line in lines if line.startswith(b"# TYPE")).values()) == 1
    several.runners[SECOND].release()
    assert call.json() and several.engines[SECOND].stats().cached_blocks
    assert several.post("/reset_prefix_cache").json() == {"success": True}
    assert not several.engines[SECOND].stats().cached_blocks
    assert "200 model=second%20100%25 in=" in caplog.text


def test_under_a_mixed_load_each_keeps_its_bits_and_nothing_is_left(several):
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(["the", "mill", "river", "wheel"], k=rng.randint(1, 9)))

    def request():
        seeded = {"prompt": text(), "seed": 1, "n": rng.randint(1, 3), "logprobs": 1}
        texts = [text() for _ in range(rng.randint(1, 200))]
        return rng.choice(
            [
                (COMPLETIONS, seeded | {"model": "tiny", "max_tokens": 90}),
                (COMPLETIONS, seeded | {"model": SECOND, "stream": True}),
                ("/v1/embeddings", {"input": texts}),
                ("/classify", {"input": texts}),
                ("/score", {"queries": text(), "documents": texts}),
            ]
        )

    def result(path, call):
        return answers(call) if path == COMPLETIONS else call.json()["data"]

    requests = [request() for _ in range(15)]
    alone = [result(path, several.post(path, body)) for path, body in requests]
    same_id = {"x-request-id": "same"}
    calls = [[several.post(*each, same_id) for _ in range(2)] for each in requests]
    for _, dropped in rng.sample(calls, len(calls)):
        dropped.close()
    assert [result(r[0], kept) for r, (kept, _) in zip(requests, calls, strict=True)] == alone
    assert len({(path, body.get("model")) for path, body in requests}) == 5


def test_one_engines_failure_lets_the_others_finish_and_then_stops_the_server(small_models, caplog):
    first, second = (load_small(small_models[name]) for name in ("tiny", SECOND))
    with live_server(first, others={SECOND: second}) as server:
        expected = answer(server.complete("Hi", **GREEDY))
        server.runner.hold()
        bystander = server.complete("Hi", **GREEDY)
        server.runner.wait_for_step()
        server.runners[SECOND].failure = RuntimeError("planted")
        assert server.complete("Hi", model=SECOND).error(503)
        wait_until(lambda: f"the engine of {SECOND} failed" in caplog.text, "the shutdown")
        server.runner.release()
        assert answer(bystander) == expected
        wait_until(lambda: not server.thread.is_alive(), "the server to stop")
        assert server.llm.is_stopped


def test_a_model_that_is_missing_is_named_before_any_is_loaded(small_models, monkeypatch):
    monkeypatch.setattr("tokenmill.server.loading.load", pytest.fail)
    args = [AsyncEngineArgs(small_models["tiny"]), AsyncEngineArgs("./x", served_model_name="lost")]
    with pytest.raises(ModelLoadError, match=r"^lost: .*\./x"):
        load_models([ModelOptions(each, ServerSettings()) for each in args])


def test_in_little_memory_the_first_model_leaves_the_second_its_share(small_models, monkeypatch):
    def sizes(spare_bytes, **first):
        available = 3 * WORKING_BYTES + 2**22 + spare_bytes  # The weights take under 4 MiB.
        monkeypatch.setattr(host, "available_memory", lambda: available)
        monkeypatch.setattr(runner, "_runners", set())
        own = {"tiny": first, "embedder": {}, SECOND: {}}
        shared = {"threads": 1, "gpu_memory_utilization": 1}
        each = [AsyncEngineArgs(small_models[name], **shared, **own[name]) for name in own]
        models = load_models([ModelOptions(args, ServerSettings()) for args in each])
        for model in models:
            model.llm.shutdown()
        used = [
            m.llm.info.weight_bytes + m.llm.info.num_blocks * m.llm.info.block_bytes for m in models
        ]
        assert sum(used) + 3 * WORKING_BYTES <= available
        return [model.llm.info.num_blocks for model in models]

    first, embedder, second = sizes(2**22)
    assert first == second > embedder == 0
    assert sizes(2**22, max_model_len=64, num_gpu_blocks_override=4)[2] > 1.9 * second
    with pytest.raises(ModelLoadError, match="more memory than they may use"):
        sizes(0, kv_cache_memory_bytes="1G")


def test_the_command_serves_them_and_drains(small_models):
    paths = [small_models[name] for name in ("tiny", "embedder", "reranker")]
    with server_process(*paths, "--threads", 1, "--served-model-name", "chat") as server:
        assert server.post(CHAT, HI).json()["model"] == "chat"
        assert server.post("/v1/rerank", PAIR).json()["model"] == str(paths[2])
        server.process.terminate()
        assert server.exit_status() == 0
        assert f"Serving chat, {paths[1]}, {paths[2]} at" in server.log
