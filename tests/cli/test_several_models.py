"""Which flags each model of `tokenmill serve` gets."""

import pytest

from tests.cli.test_serve import assert_refused
from tokenmill.config import AsyncEngineArgs

CONFIG = """\
threads: 3
max-model-len: 8K
reasoning-parser: qwen3
models:
  - model: org/chat
    served-model-name: [chat, 1.10]
    max-num-seqs: 4
  - model: org/embedder
    quantization: int8
    reasoning-parser: deepseek_r1
  - org/reranker
"""


@pytest.fixture
def config(tmp_path):
    def write(text=CONFIG):
        (tmp_path / "config.yaml").write_text(text)
        return f"--config {tmp_path / 'config.yaml'}"

    return write


def test_a_models_flag_is_the_first_models_and_the_processs_are_shared(launch):
    flags = "-q int4 --served-model-name chat --threads 3 --gpu-memory-utilization 0.5"
    shared = {"threads": 3, "gpu_memory_utilization": 0.5}
    assert [model.args for model in launch(f"a b c {flags}").models] == [
        AsyncEngineArgs("a", quantization="int4", served_model_name=["chat"], **shared),
        AsyncEngineArgs("b", **shared),
        AsyncEngineArgs("c", **shared),
    ]


def test_the_file_has_flags_for_each_and_the_command_line_wins(launch, config):
    first = {"served_model_name": ["chat", "1.10"], "max_model_len": 8192, "max_num_seqs": 9}
    models = launch(f"{config()} --max-num-seqs 9").models
    assert [model.args for model in models] == [
        AsyncEngineArgs("org/chat", threads=3, **first),
        AsyncEngineArgs("org/embedder", threads=3, quantization="int8"),
        AsyncEngineArgs("org/reranker", threads=3),
    ]
    assert [m.settings.reasoning_parser for m in models] == ["qwen3", "deepseek_r1", "qwen3"]


def test_named_models_set_the_order_and_take_their_entries(launch, config):
    models = launch(f"new org/reranker org/embedder org/chat {config()}").models
    assert [(m.args.model_name, m.args.quantization) for m in models] == [
        ("new", None),
        ("org/reranker", None),
        ("org/embedder", "int8"),
        ("chat", None),
    ]


@pytest.mark.parametrize(
    ("names", "text", "cause"),
    [
        ("a a", "# No flags.", "Two models are named a"),
        ("", "models: [{model: a, served-model-name: b}, b]", "Two models are named b"),
        ("a b", "models: [{model: c, dtype: half}]", "c under `models`"),
        ("", "models: a", "models must be a list"),
        ("", "models: [a, {dtype: half}]", "entry 2 of models: `model` is missing"),
        ("", "models: [a, [b]]", "entry 2 of models: `model` is missing"),
        ("", "models: [a, {model: b, threads: 2}]", "threads is the same for all models"),
        ("", "models: [a, {model: b, api-key: k}]", "api-key is the same for all models"),
        ("", "models: [a, {model: b, dtpye: half}]", "entry 2 of models: unknown flag --dtpye"),
        ("", "models: [a, {model: b, dtype: int3}]", "b: dtype"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_loads(launch, config, names, text, cause):
    assert_refused(launch(f"{names} {config(text)}"), cause)
