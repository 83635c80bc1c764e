"""LoRA adapters over HTTP: each is a model of its own name."""

import pytest

from tests.server.replies import GREEDY, answer
from tests.support.http_client import COMPLETIONS
from tests.support.live_server import live_server
from tests.support.tiny_model import write_adapter
from tokenmill.config import EngineArgs
from tokenmill.loading import load_model

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture
def adapting(tiny_folder, tmp_path):
    options = {"enable_lora": True, "lora_modules": [f"first={write_adapter(tmp_path / 'first')}"]}
    model = load_model(EngineArgs(str(tiny_folder), **options))
    with live_server(model, allows_lora_updates=True, **options) as server:
        yield server
    model.close()


def ask(server, name):
    return server.post(
        COMPLETIONS, {"model": name, "prompt": "Hi", "max_tokens": 4, "logprobs": 0, **GREEDY}
    )


def test_an_adapter_is_listed_and_answers_under_its_name(adapting):
    cards = adapting.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("tiny", None), ("first", "tiny")]
    base, adapted = ask(adapting, "tiny"), ask(adapting, "first")
    assert adapted.json()["model"] == "first" and answer(adapted) != answer(base)
    assert adapted.json()["system_fingerprint"] != base.json()["system_fingerprint"]
    chat = {
        "model": "first",
        "messages": [{"role": "user", "content": "Hi"}],
        "logprobs": True,
        "max_tokens": 2,
        **GREEDY,
    }
    replies = [
        adapting.post("/v1/chat/completions", chat | {"model": name}) for name in ("tiny", "first")
    ]
    assert answer(replies[0]) != answer(replies[1])


def test_adapters_come_and_go_while_it_runs(adapting, tmp_path):
    same = {"lora_name": "second", "lora_path": str(write_adapter(tmp_path / "same"))}
    other = same | {"lora_path": str(write_adapter(tmp_path / "other", seed=1))}
    assert adapting.post(LOAD, same).body.decode().startswith("Success")
    assert answer(ask(adapting, "second")) == answer(ask(adapting, "first"))
    for bad in (
        other,
        other | {"lora_name": "tiny", "load_inplace": True},
        same | {"lora_name": "\n"},
    ):
        assert adapting.post(LOAD, bad).status == 400
    nowhere = other | {"lora_path": str(tmp_path), "load_inplace": True}
    assert adapting.post(LOAD, nowhere).error()["param"] == "lora_path"
    assert answer(ask(adapting, "second")) == answer(ask(adapting, "first"))
    assert adapting.post(LOAD, other | {"load_inplace": True}).status == 200
    assert answer(ask(adapting, "second")) != answer(ask(adapting, "first"))
    codes = [
        adapting.post(UNLOAD, {"lora_name": name}).status for name in ("second", "second", "tiny")
    ]
    assert codes == [200, 404, 400] and ask(adapting, "second").status == 404


def test_loading_needs_the_opt_in(server, tmp_path):
    reply = server.post(LOAD, {"lora_name": "a", "lora_path": str(write_adapter(tmp_path))})
    assert reply.status == 501 and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in reply.body.decode()
