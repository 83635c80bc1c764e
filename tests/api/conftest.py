import contextlib
import dataclasses

import pytest

from tokenmill import LLM, AsyncLLM, EngineArgs


@pytest.fixture
def make_llm(tiny_loaded):
    """An LLM on the shared tiny model, with an empty cache. Use only the latest one made."""

    def make(runner=None, **options):
        model = dataclasses.replace(tiny_loaded, runner=runner or tiny_loaded.runner)
        return LLM.from_engine_args(EngineArgs(model.config.model, **options), model)

    return make


@pytest.fixture
def make_async_llm(tiny_loaded):
    with contextlib.ExitStack() as stack:

        def make(**options):
            llm = AsyncLLM(EngineArgs(tiny_loaded.config.model, **options), tiny_loaded)
            stack.callback(llm.shutdown)
            return llm

        yield make


@pytest.fixture
def llm(make_llm):
    return make_llm()


@pytest.fixture(scope="session")
def tokenizer(tiny_loaded):
    return tiny_loaded.tokenizer
