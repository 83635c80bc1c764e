from dataclasses import dataclass

import pytest

from tests.support.tiny_model import TOKENIZER_SOURCE
from tokenmill.checkpoint.source import ModelSource
from tokenmill.cli import main
from tokenmill.text.tokenizer.tokenizer import Tokenizer


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def smol_tokenizer_folder():
    return ModelSource(TOKENIZER_SOURCE).folder()


@pytest.fixture(scope="session")
def smol_tokenizer(smol_tokenizer_folder):
    return Tokenizer.load(smol_tokenizer_folder)


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    """Runs `tokenmill bench ...` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(*words):
        try:
            status = main(["bench", *map(str, words)])
        except SystemExit as refusal:
            status = refusal.code
        return Outcome(status, *capsys.readouterr())

    return run
