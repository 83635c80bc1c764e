"""A file that changes while a model loads gives an error, never a mixture of two models."""

import os
import shutil

import pytest

from tests.support.refusal import refused
from tests.support.tiny_model import make_tiny_llama
from tokenmill import LLM
from tokenmill.models import Model


def rename_over(path):
    os.replace(shutil.copy2(path, path.with_suffix(".new")), path)


def overwrite_and_keep_the_times(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        with path.open("r+b") as file:
            file.write(path.read_bytes()[:1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("model.safetensors", rename_over),
        ("model.safetensors", overwrite_and_keep_the_times),
        ("config.json", os.remove),
        ("tokenizer.json", rename_over),
    ],
)
def test_a_file_that_changes_before_the_weights_are_packed(tmp_path, monkeypatch, file, change):
    folder, record = make_tiny_llama(tmp_path), Model.record

    def record_and_change(*args):
        program = record(*args)
        change(folder / file)
        return program

    monkeypatch.setattr(Model, "record", record_and_change)
    with refused(file, "changed while the model was loading"):
        LLM(str(folder), max_model_len=64)
