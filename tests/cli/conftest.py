import shlex
from types import SimpleNamespace

import pytest

from tokenmill import LLM, EngineArgs
from tokenmill.cli import main, serve


@pytest.fixture
def llm(tiny_loaded):
    return LLM.from_engine_args(EngineArgs(tiny_loaded.config.model), tiny_loaded)


@pytest.fixture
def launch(monkeypatch, capsys, tiny_loaded):
    """Runs the command up to the loading of the model, and returns what it would have served."""

    def launch(line):
        seen = SimpleNamespace(engine=None)

        def load(args):
            seen.engine = args
            return SimpleNamespace(info=tiny_loaded.info, model_config=tiny_loaded.config)

        def record(_, settings, listener, hosting):
            seen.settings, seen.hosting, seen.address = settings, hosting, listener.getsockname()
            return 0

        monkeypatch.setattr(serve.AsyncLLM, "from_engine_args", load)
        monkeypatch.setattr(serve, "serve", record)
        monkeypatch.setattr(serve, "_configure_logging", lambda _: None)
        try:
            seen.status = main(["serve", "--port=0", *shlex.split(line)])
        except SystemExit as stop:
            seen.status = stop.code
        seen.error = capsys.readouterr().err
        return seen

    return launch
