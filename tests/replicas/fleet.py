"""A `tokenmill serve --replicas` process, as its clients and its operator see it."""

import contextlib
import itertools
import os
import re
import time
from pathlib import Path

import psutil

from tests.support.http_client import Client, wait_until
from tests.support.live_server import server_process

KEY = "fleet-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
ENDLESS = {"n": 8, "max_tokens": 8000, "ignore_eos": True}  # It outlasts any test by far.
LEDGER = ("tokenmill:live_requests", "tokenmill:live_sequences", "tokenmill:held_kv_blocks")
RESTART_SECONDS = 120

_topics = itertools.count()


def new_prompt():
    """Long enough for affinity, and with a beginning that no replica has seen."""
    return f"Topic {next(_topics)}. " + "The river runs down to the mill. " * 12


def rank_of(call):
    return int(call.response.headers["x-tokenmill-replica"])


def tripwire(log):
    paths = [str(Path(__file__).with_name("tripwire")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "TRIPWIRE_LOG": str(log)}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Fleet(Client):
    def __init__(self, server):
        super().__init__(server.port)
        self.server = server
        self._calls = []

    def post(self, path, body=None, headers=None):
        self._calls.append(super().post(path, body, AUTHORIZED | (headers or {})))
        return self._calls[-1]

    def get(self, path, headers=None):
        return super().get(path, AUTHORIZED | (headers or {}))

    def hang_up(self):
        while self._calls:
            self._calls.pop().close()

    def processes(self):
        command = psutil.Process(self.server.process.pid)
        return [command, *command.children(recursive=True)]

    def folder(self):
        """Where its private Ray keeps its files."""
        commands = " ".join(word for process in self.processes() for word in process.cmdline())
        return Path(re.search(r"--temp_dir=(\S+)", commands)[1]).parent

    def replica_process(self, rank):
        pattern = rf"pid=(\d+)\).* Replica {rank}\."
        wait_until(lambda: re.search(pattern, self.server.log), "the replica's log")
        pid = int(re.findall(pattern, self.server.log)[-1])
        return next(process for process in self.processes() if process.pid == pid)

    def prompt_for(self, rank):
        """A prompt that the router associates with that replica."""
        for prompt in (new_prompt() for _ in range(100)):
            call = self.complete(prompt, max_tokens=1)
            if call.json() and rank_of(call) == rank:
                return prompt
        raise AssertionError(f"No new prompt went to replica {rank}.")

    def by_rank(self, *names, **labels):
        """The sum of those metrics for each replica that answers."""
        totals = {}
        for sample in self.samples():
            if sample.name in names and labels.items() <= sample.labels.items():
                rank = int(sample.labels["engine"])
                totals[rank] = totals.get(rank, 0) + sample.value
        return totals

    def wait_for(self, expected, *names, seconds=30):
        deadline = time.monotonic() + seconds
        while (found := self.by_rank(*names)) != expected:
            assert time.monotonic() < deadline, f"{names} stayed at {found}."
            time.sleep(0.05)

    def num_open(self):
        return self.get("/load").json()["server_load"]

    def num_ended(self, reason):
        return sum(self.by_rank("vllm:request_success_total", finished_reason=reason).values())


@contextlib.contextmanager
def fleet_process(model, *words, env):
    words = ("--replicas", 2, "--api-key", KEY, "--served-model-name", "tiny", *words)
    words += ("--stream-interval", 8)  # The tiny model would keep Ray busy with its chunks.
    with server_process(model, *words, env=env) as server:
        try:
            yield Fleet(server)
        finally:
            server.process.terminate()
            server.exit_status()
            print(server.log)  # Shown if a test failed.
