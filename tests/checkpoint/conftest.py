"""A mock of the Hub, at which the real huggingface_hub is pointed."""

import socket

import pytest
from huggingface_hub import constants, file_download

from tests.checkpoint.mock_hub import MockHub


def point_at(monkeypatch, url):
    """huggingface_hub reads HF_ENDPOINT only once, into these."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Its older versions keep a copy.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", url)


@pytest.fixture
def hub(monkeypatch):
    hub = MockHub()
    point_at(monkeypatch, hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield hub
    hub.close()


@pytest.fixture
def unplug(monkeypatch):
    """After a call, connections go to a port of ours on which nothing listens."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield lambda: point_at(monkeypatch, f"http://127.0.0.1:{deaf.getsockname()[1]}")
