"""Models by folder: which files are used, and what is said when they are wrong."""

import json

import numpy as np
import pytest

from tests.support.refusal import refused
from tests.support.safetensors_file import safetensors_bytes, sharded_files
from tests.support.tiny_model import SMALLEST_CONFIG, llama_tensors, write_llama
from tests.support.weight_digest import weight_digest
from tokenmill.checkpoint.source import ModelSource
from tokenmill.models import open_model

INDEX = "model.safetensors.index.json"
TENSORS = llama_tensors(SMALLEST_CONFIG)
UP = "model.layers.1.mlp.up_proj.weight"


def load(folder, **overrides):
    return weight_digest(open_model(ModelSource(folder), overrides))


@pytest.fixture
def whole(tmp_path):
    return write_llama(tmp_path / "whole", SMALLEST_CONFIG)


@pytest.fixture
def sharded(tmp_path):
    folder = write_llama(tmp_path / "sharded", SMALLEST_CONFIG)
    (folder / "model.safetensors").unlink()
    for name, contents in sharded_files(TENSORS, 3).items():
        (folder / name).write_bytes(contents)
    return folder


def test_the_digest_ignores_place_and_sharding(whole, sharded):
    assert load(whole) == load(sharded)
    (sharded / INDEX).unlink()
    assert load(whole) == load(sharded)


def test_the_digest_follows_every_vector_and_the_settings_that_matter(whole, tmp_path):
    norm = TENSORS["model.norm.weight"].copy()
    norm[41] += 1
    tuned = write_llama(tmp_path / "tuned", SMALLEST_CONFIG, TENSORS | {"model.norm.weight": norm})
    assert len({load(whole), load(tuned), load(whole, rope_theta=5000)}) == 3
    assert load(whole, transformers_version="9") == load(whole)


def test_a_folder_may_be_relative_or_under_the_home(whole, monkeypatch):
    monkeypatch.chdir(whole.parent)
    monkeypatch.setenv("HOME", str(whole.parent))
    assert ModelSource("whole").folder() == ModelSource("~/whole/").folder() == whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(whole, encoding):
    digest = load(whole)
    text = json.dumps(SMALLEST_CONFIG, indent=2)
    (whole / "config.json").write_text(text, encoding, newline="\r\n")
    assert load(whole) == digest


@pytest.mark.parametrize("name", ["", "./absent", "/absent/model", "a/b/c", "two\nlines", "a\0b"])
def test_a_missing_folder(name):
    with refused("There is no folder", repr(name)):
        load(name)


def test_a_file_in_place_of_a_folder(whole):
    with refused("model.safetensors is a file"):
        load(whole / "model.safetensors")


@pytest.mark.parametrize(
    ("removed", "added", "cause"),
    [
        ("config.json", "notes.txt", "has no config.json."),
        ("config.json", "adapter_config.json", "LoRA adapter"),
        ("model.safetensors", "notes.txt", "has no model.safetensors."),
        ("model.safetensors", "pytorch_model-00001-of-00002.bin", "PyTorch .bin"),
        ("model.safetensors", "tiny-Q8_0.gguf", "GGUF"),
        ("model.safetensors", "consolidated.safetensors", "consolidated"),
    ],
)
def test_a_folder_with_something_else(whole, removed, added, cause):
    (whole / removed).rename(whole / added)
    with refused(str(whole), cause):
        load(whole)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1,\n}', "line 3"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_json_file(sharded, file, contents, cause):
    (sharded / file).write_bytes(contents)
    with refused(file, cause):
        load(sharded)


@pytest.mark.parametrize(
    "shard", ["../whole/model.safetensors", "{whole}/model.safetensors", "config.json", 7, ["a"]]
)
def test_an_index_may_name_only_safetensors_files_beside_it(whole, sharded, shard):
    shard = shard.format(whole=whole) if isinstance(shard, str) else shard
    (sharded / INDEX).write_text(json.dumps({"weight_map": {UP: shard}}))
    with refused(INDEX, "not a safetensors file beside it"):
        load(sharded)


def test_an_index_with_no_map(sharded):
    (sharded / INDEX).write_text("{}")
    with refused(INDEX, "weight_map"):
        load(sharded)


def test_a_missing_shard(sharded):
    (sharded / "model-00002-of-00003.safetensors").unlink()
    with refused("has no model-00002-of-00003.safetensors"):
        load(sharded)


def test_a_tensor_in_two_shards(sharded):
    for number in (1, 3):
        shard = sharded / f"model-0000{number}-of-00003.safetensors"
        shard.write_bytes(safetensors_bytes({"twice": np.ones(1)}))
    with refused("'twice' is in both", "00001-of", "00003-of"):
        load(sharded)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"no tensor {UP}"),
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
        ({UP: TENSORS[UP].T}, "has shape [64, 160], but config.json calls for [160, 64]"),
        ({"model.norm.weight": np.ones((1, 64))}, "has shape [1, 64]"),
        ({"model.norm.weight": np.full(64, np.nan)}, "NaN"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(256)}, "q_proj.bias, which its config"),
        ({"model.layers.2.input_layernorm.weight": np.ones(64)}, "model.layers.2.*"),
    ],
)
def test_tensors_that_disagree_with_the_config(tmp_path, changes, cause):
    tensors = {name: value for name, value in (TENSORS | changes).items() if value is not None}
    with refused(cause):
        load(write_llama(tmp_path, SMALLEST_CONFIG, tensors))


def test_quantised_tensors_that_the_config_does_not_mention(whole):
    (whole / "model.safetensors").write_bytes(safetensors_bytes(TENSORS, "I8"))
    with refused("type I8", "already quantised"):
        load(whole)


def test_an_adapter_beside_base_weights_is_not_ignored(whole):
    (whole / "adapter_config.json").write_text("{}")
    with refused("adapter_config.json", "LoRA"):
        load(whole)
