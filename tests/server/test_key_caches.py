"""API keys share no cache, in memory or on disk, on any route."""

import contextlib
import time

import pytest

from tests.server.replies import GREEDY, answer
from tests.support.http_client import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.live_server import live_server
from tokenmill.config import EngineArgs
from tokenmill.loading import load_model
from tokenmill.runner.disk import DiskStore
from tokenmill.utils.caller import caller_scope, calling_with, scoped_salt

SECRET = "The name of the witness is Rumpelstiltskin. " * 6
TURNS = [{"role": "user", "content": SECRET}]
BODIES = {
    COMPLETIONS: {"prompt": SECRET, "max_tokens": 1},
    CHAT: {"messages": TURNS, "max_tokens": 1},
    f"{CHAT}/batch": {"messages": [TURNS], "max_tokens": 1},
    RESPONSES: {"input": SECRET, "max_output_tokens": 16},
    MESSAGES: {"model": "tiny", "messages": TURNS, "max_tokens": 1},
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def hits(server, key, path=COMPLETIONS, body=BODIES[COMPLETIONS], **fields):
    before = server.llm.stats().counters.prefix_cache_hits
    call = server.post(path, body | fields, bearer(key))
    assert call.status == 200 and call.body
    return server.llm.stats().counters.prefix_cache_hits - before


@pytest.mark.parametrize(
    ("path", "fields"), [*((path, {}) for path in BODIES), (MESSAGES, {"stream": True})]
)
def test_a_key_finds_only_its_own_prompts(start_server, path, fields):
    server = start_server(api_key=["red", "blue"])
    found = [hits(server, key, path, BODIES[path], **fields) for key in ["red", "blue"] * 2]
    assert found[:2] == [0, 0] and found[2] == found[3] >= 32


def test_a_decoder_that_pools_keeps_keys_apart(tiny_folder):
    args = EngineArgs(tiny_folder, convert="embed", max_model_len=512, threads=1)
    with (
        contextlib.closing(load_model(args)) as model,
        live_server(model, api_key=["red", "blue"]) as server,
    ):
        for path, body in {
            "/v1/embeddings": {"input": SECRET},
            "/v1/rerank": {"query": "Who?", "documents": [SECRET.upper()]},
        }.items():
            first, other, again = (hits(server, key, path, body) for key in ("red", "blue", "red"))
            assert first == other == 0 and again >= 32


def test_a_salt_divides_a_keys_cache_and_changes_no_answer(start_server, shared_server):
    server = start_server(api_key=["red"])
    assert [hits(server, "red", cache_salt=salt) for salt in (None, "a", "b")] == [0, 0, 0]
    assert hits(server, "red", cache_salt="a") >= 32
    fields = {"seed": 1, "logprobs": 2, "max_tokens": 6}
    keyed = answer(server.complete(SECRET, bearer("red"), **fields))
    assert keyed == answer(shared_server.complete(SECRET, **fields))


def test_on_disk_a_cache_follows_its_key_and_no_salt_reaches_it(tiny_folder, tmp_path, monkeypatch):
    write = DiskStore._write_file  # The disk is slow, so a shutdown must wait for it.
    monkeypatch.setattr(DiskStore, "_write_file", lambda *args: time.sleep(0.01) or write(*args))

    @contextlib.contextmanager
    def restarted(*keys):
        args = EngineArgs(tiny_folder, kv_cache_dir=tmp_path, max_model_len=512, threads=1)
        with (
            contextlib.closing(load_model(args)) as model,
            live_server(model, api_key=keys) as server,
        ):
            yield server

    with calling_with("red-key"):
        guesses = [None, "red-key", caller_scope(), scoped_salt(None)]
    with restarted("red-key", "blue-key") as server:
        assert hits(server, "red-key", **GREEDY) == 0
    with restarted("green-key", "red-key") as server:
        assert [hits(server, "green-key", cache_salt=each) for each in guesses] == [0] * 4
    with restarted() as server:
        assert [hits(server, None, cache_salt=each) for each in guesses] == [0] * 4
    with restarted("green-key", "red-key") as server:
        assert hits(server, "red-key") >= 32
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not any(b"red-key" in bytes(path) + path.read_bytes() for path in files)
