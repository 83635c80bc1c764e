"""What is refused before Ray starts."""

import socket
import sys

import pytest

from tokenmill.cli import main


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr("tokenmill.cli.serve._configure_logging", lambda _: None)

    def run(*words):
        assert main(["serve", "./no-such-model", "--port", "0", *words]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    "words",
    [
        "--uds a.sock",
        "--ssl-ca-certs ca.pem",
        "--ssl-cert-reqs 2",
        "--ssl-ciphers HIGH",
        "--client-timeout 5",
        "--uvicorn-log-level debug",
    ],
)
def test_flags_that_ray_cannot_honour_are_named(refusal, words):
    flag, value = words.split()
    assert f"{flag} cannot be used with --replicas" in refusal("--replicas", "2", flag, value)


def test_one_list_of_cores_cannot_serve_all_replicas(refusal, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-3")
    assert "VLLM_CPU_OMP_THREADS_BIND cannot" in refusal("--replicas", "2")


def test_a_cluster_needs_replicas(refusal):
    assert "--ray-address needs --replicas" in refusal("--ray-address", "127.0.0.1:1")


@pytest.mark.parametrize("address", ["auto", " ", "ray://127.0.0.1:10001", "127.0.0.1:99999"])
def test_only_a_host_and_port_name_a_cluster(refusal, address):
    assert "takes the HOST:PORT" in refusal("--replicas", "2", "--ray-address", address)


def test_a_head_that_is_not_there_is_reported_at_once(refusal):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"No Ray answers at {address}" in refusal(
            "--replicas", "2", "--ray-address", address
        )


def test_a_missing_model_does_not_wait_for_ray(refusal):
    assert "no-such-model" in refusal("--replicas", "2")


def test_without_ray_the_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install 'tokenmill[ray]'" in refusal("--replicas", "2")
