import contextlib

import pytest

from tests.server.scripts import REVEALING_TEMPLATE
from tests.support.live_server import live_server
from tests.support.small_models import load_small
from tokenmill.config import EngineArgs
from tokenmill.loading import load_model


@pytest.fixture(scope="package")
def shared_server(tiny_folder):
    model = load_model(EngineArgs(tiny_folder, max_model_len=2048, threads=1))
    options = {"enable_prompt_tokens_details": True, "enable_tokenizer_info_endpoint": True}
    with live_server(model, **options) as server:
        yield server
    model.close()


@pytest.fixture
def server(shared_server):
    """The tiny model with nearly default settings. Whatever a test did, it must still answer."""
    yield shared_server
    shared_server.runner.script = None
    shared_server.runner.release()
    shared_server.wait_until_empty()
    assert shared_server.complete("Still there?", max_tokens=1).json()["choices"]


@pytest.fixture(scope="package")
def shared_thinker(tiny_folder):
    args = EngineArgs(tiny_folder, max_model_len=2048, threads=1, chat_template=REVEALING_TEMPLATE)
    model = load_model(args)
    with live_server(model, reasoning_parser="qwen3", tool_call_parser="hermes") as server:
        yield server
    model.close()


@pytest.fixture
def thinker(shared_thinker):
    """The tiny model with a parser for thoughts, and a template that leaves nothing out."""
    yield shared_thinker
    shared_thinker.runner.script = None


@pytest.fixture
def start_server(tiny_loaded):
    """Starts one server on the tiny model with settings of its own."""
    with contextlib.ExitStack() as servers:
        yield lambda **options: servers.enter_context(live_server(tiny_loaded, **options))


@pytest.fixture(scope="package")
def shared_several(small_models):
    loaded = {name: load_small(path) for name, path in small_models.items()}
    with live_server(loaded.pop("tiny"), others=loaded, dev_mode=True) as server:
        yield server


@pytest.fixture
def several(shared_several):
    """Two models that generate, an embedder, a reranker and a classifier, on one port."""
    yield shared_several
    for runner in shared_several.runners.values():
        runner.release()
    shared_several.wait_until_empty()
