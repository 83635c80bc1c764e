"""--ray-address, against a head that the test starts."""

import json
import os
import signal
import ssl
import subprocess
import sys
from http.client import HTTPSConnection

import pytest
import trustme

from tests.replicas.fleet import ENDLESS, fleet_process, new_prompt, rank_of, tripwire
from tests.support.http_client import wait_until
from tests.support.steered_runner import PATIENCE_SECONDS

# Not `ray start`, which would probe metadata servers and report that its reporting is off.
HEAD = """
import json, os, sys
from tokenmill.replicas import cluster

with cluster.embedded(num_cpus=2) as address:
    import ray

    print(json.dumps([address, os.environ["RAY_AUTH_TOKEN"]]), file=sys.stderr, flush=True)
    for _ in sys.stdin:
        print(json.dumps(ray.util.list_named_actors(True)), file=sys.stderr, flush=True)
"""


class Head:
    def __init__(self, process, env):
        self.process = process
        self.address, token = self._read()
        self.env = env | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}

    def actors(self):
        print(file=self.process.stdin, flush=True)
        return self._read()

    def _read(self):
        return json.loads(next(line for line in self.process.stderr if line.startswith("[")))


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    env = tripwire(tmp_path_factory.mktemp("tripwire") / "log")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=os.environ | env, **pipes) as process:
        yield Head(process, env)
        process.communicate(timeout=PATIENCE_SECONDS)


def refusal(head, model, *words, env=None):
    """The last line of a `tokenmill serve` that must fail."""
    command = [sys.executable, "-m", "tokenmill", "serve", model, "--port", "0", *words]
    ran = subprocess.run(
        [*command, "--ray-address", head.address],
        env=os.environ | head.env | (env or {}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ran.returncode == 1, ran.stderr
    return next(line for line in ran.stderr.splitlines() if line.startswith("tokenmill: error: "))


def test_it_serves_on_a_cluster_and_leaves_it_as_it_was(head, tiny_folder, tmp_path):
    authority, certificate = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    authority.configure_trust(trust := ssl.create_default_context())
    flags = ("--ray-address", head.address, "--no-prefix-affinity", "--shutdown-timeout", 0.1)
    with fleet_process(tiny_folder, *flags, "--ssl-certfile", certificate, env=head.env) as fleet:
        fleet.connect = lambda: HTTPSConnection(
            "127.0.0.1", fleet.port, timeout=PATIENCE_SECONDS, context=trust
        )
        assert len(fleet.processes()) == 1  # It started no Ray of its own.
        prompt, first_answers = new_prompt(), {}
        for _ in range(30):
            call = fleet.complete(prompt, max_tokens=8)
            first_answers.setdefault(rank_of(call), call.json()["choices"][0]["text"])
        assert len(set(first_answers.values())) == 2  # No affinity, and no seed in common.
        assert "already runs Ray Serve" in refusal(head, tiny_folder, "--replicas", "1")

        plain, streamed = (fleet.complete("Hi", stream=on, **ENDLESS) for on in (False, True))
        wait_until(lambda: fleet.num_open() == 2, "both requests")
        fleet.server.process.send_signal(signal.SIGINT)
        assert "shutting down" in plain.error(503)["message"]
        assert "shutting down" in streamed.events()[-1]["error"]["message"]
        assert fleet.server.exit_status() == 0
    wait_until(lambda: head.actors() == [], "Serve to leave the cluster")


def test_a_model_that_fails_on_the_replicas_is_explained_in_a_line(head, tiny_folder):
    line = refusal(head, tiny_folder, "--replicas", "1", "--max-model-len", "9000")
    assert line.endswith("was made for at most 8192 tokens.")
    wait_until(lambda: head.actors() == [], "Serve to leave the cluster")


def test_a_wrong_token_is_explained_in_a_line(head, tiny_folder):
    line = refusal(head, tiny_folder, "--replicas", "1", env={"RAY_AUTH_TOKEN": "wrong"})
    assert "Cannot join the Ray cluster" in line and "token" in line
