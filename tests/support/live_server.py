"""Real servers on loopback: on a thread, where a test can steer the engine, or as a process."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.support.http_client import Client, wait_until
from tests.support.steered_runner import PATIENCE_SECONDS, SteeredRunner
from tokenmill.api.async_llm import AsyncLLM
from tokenmill.config import AsyncEngineArgs
from tokenmill.engine.records import Ledger
from tokenmill.server.http.listener import claim_port
from tokenmill.server.model import ServedModel
from tokenmill.server.serve import Hosting, Server
from tokenmill.server.settings import ServerSettings

MODEL_NAME = "tiny"
_LOAD_SECONDS = 600  # A model may have to be downloaded.


class LiveServer(Client):
    def __init__(self, port, engines, runners, server, thread):
        super().__init__(port)
        self.engines, self.runners, self.server, self.thread = engines, runners, server, thread
        self.llm, self.runner = engines[MODEL_NAME], runners[MODEL_NAME]

    @property
    def tokenizer(self):
        return self.llm.get_tokenizer()

    def script(self, *texts):
        """Makes the model write one of `texts`, picked by the choice's seed, and then stop."""
        end = self.tokenizer.eos_token_id
        scripts = [[*self.tokenizer.encode(text, False), end] for text in texts]
        self.runner.script = lambda seed: scripts[seed % len(scripts)]

    def wait_for_handlers(self, count):
        """Waits until the HTTP side is working on exactly that many requests."""
        wait_until(lambda: len(self.server.server_state.tasks) == count, f"{count} handlers")

    def wait_for_requests(self, count):
        wait_until(lambda: self.llm.ledger().requests == count, f"{count} requests in the engine")

    def wait_until_empty(self):
        self.wait_for_handlers(0)
        for llm in self.engines.values():
            wait_until(lambda llm=llm: llm.ledger() == Ledger(), "an empty ledger")


@contextlib.contextmanager
def live_server(model, *, limits=None, others=None, **options):
    """Serves a LoadedModel. `options` are fields of the server's or the engine's settings.

    `others` has more models by name. The result has their engines and runners by name too.
    """
    settings, hosting = _take(ServerSettings, options), _take(Hosting, options)
    engines, runners = {}, {}
    for name, each in {MODEL_NAME: model, **(others or {})}.items():
        own, own_limits = (options, limits or {}) if each is model else ({}, {})
        args = AsyncEngineArgs(each.config.model, **{"served_model_name": name, **own})
        runners[name] = SteeredRunner(each.runner, **own_limits)
        engines[name] = AsyncLLM(args, dataclasses.replace(each, runner=runners[name]))
    server = Server([ServedModel(llm, settings) for llm in engines.values()], settings, hosting)
    with claim_port("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started, "the server")
            yield LiveServer(listener.getsockname()[1], engines, runners, server, thread)
        finally:
            for name, llm in engines.items():
                runners[name].release()
                llm.shutdown()
            thread.join(PATIENCE_SECONDS)
    assert not thread.is_alive()


def _take(record, options):
    names = {field.name for field in dataclasses.fields(record)} & options.keys()
    return record(**{name: options.pop(name) for name in names})


class ServerProcess(Client):
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        wait_until(
            lambda: "Serving" in self.log or process.poll() is not None, "the server", _LOAD_SECONDS
        )
        assert process.poll() is None, self.log
        port = re.search(r"127\.0\.0\.1:(\d+)", self.log)
        super().__init__(port and int(port[1]))

    @property
    def log(self):
        return self._log_path.read_text()

    def exit_status(self):
        return self.process.wait(PATIENCE_SECONDS)


@contextlib.contextmanager
def server_process(*words, launcher=("-m", "tokenmill"), env=None):
    """Runs `tokenmill serve WORDS` on a free port."""
    command = [sys.executable, *launcher, "serve", "--port", "0", *map(str, words)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            yield ServerProcess(process, Path(log.name))
        finally:
            process.kill()
            process.wait()
