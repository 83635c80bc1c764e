import importlib
import json
import runpy
import shutil
import subprocess
import sys

import pytest

import tokenmill
from tests.api.helpers import generate_one, greedy, invalid
from tokenmill import LLM, AsyncEngineArgs, EngineArgs, SamplingParams
from tokenmill.exceptions import ModelLoadError, UnsupportedError
from tokenmill.lora.request import LoRARequest
from tokenmill.utils import FlexibleArgumentParser
from tokenmill.v1.metrics.reader import Counter, Gauge, Histogram

VLLM_NAMES = {
    "": "LLM SamplingParams RequestOutput CompletionOutput TextPrompt TokensPrompt EngineArgs "
    "AsyncEngineArgs AsyncLLMEngine LLMEngine PoolingParams __version__",
    ".sampling_params": "RequestOutputKind StructuredOutputsParams GuidedDecodingParams "
    "BeamSearchParams",
    ".engine.arg_utils": "EngineArgs AsyncEngineArgs",
    ".engine.async_llm_engine": "AsyncLLMEngine",
    ".v1.engine.async_llm": "AsyncLLM",
    ".outputs": "RequestOutput CompletionOutput",
    ".inputs": "TextPrompt TokensPrompt",
    ".logprobs": "Logprob FlatLogprobs",
    ".lora.request": "LoRARequest",
    ".exceptions": "VLLMValidationError",
    ".beam_search": "BeamSearchOutput BeamSearchSequence",
    ".config": "CompilationConfig CompilationMode",
    ".distributed": "cleanup_dist_env_and_memory",
    ".engine.llm_engine": "LLMEngine",
    ".v1.engine.llm_engine": "LLMEngine",
    ".entrypoints.llm": "LLM",
    ".usage.usage_lib": "UsageContext",
    ".utils": "FlexibleArgumentParser random_uuid",
    ".utils.argparse_utils": "FlexibleArgumentParser",
}


def test_vllms_import_paths_exist():
    for path, names in VLLM_NAMES.items():
        module = importlib.import_module(f"tokenmill{path}")
        assert [name for name in names.split() if not hasattr(module, name)] == []
    assert all(hasattr(tokenmill, name) for name in tokenmill.__all__)
    assert tokenmill.AsyncLLMEngine is tokenmill.AsyncLLM


def test_a_script_can_take_the_engines_flags_beside_its_own():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m")
    parser.add_argument("--own-flag")
    args = parser.parse_args(["--max_model_len", "8k", "--enforce-eager", "--own_flag", "x"])
    expected = EngineArgs("m", max_model_len=8000, enforce_eager=True)
    assert EngineArgs.from_cli_args(args) == expected
    assert type(AsyncEngineArgs.from_cli_args(args)) is AsyncEngineArgs
    assert vars(args).pop("own_flag") == "x" and EngineArgs(**vars(args)) == expected


def test_vllms_server_module_is_the_serve_command(monkeypatch):
    seen = []
    monkeypatch.setattr("tokenmill.cli.main", lambda words: seen.append(words) or 3)
    monkeypatch.setattr(sys, "argv", ["api_server", "--model", "m"])
    with pytest.raises(SystemExit, match="3"):
        runpy.run_module("tokenmill.entrypoints.openai.api_server", run_name="__main__")
    assert seen == [["serve", "--model", "m"]]


def test_a_first_answer_imports_nothing_heavy(tiny_folder):
    script = (
        "import sys, tokenmill; tokenmill.LLM(sys.argv[1]).generate('Hi', use_tqdm=False);"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output(
        [sys.executable, "-c", script, tiny_folder], text=True
    ).split()
    heavy = {"torch", "transformers", "llguidance", "prometheus_client", "huggingface_hub", "tqdm"}
    assert "tokenizers" in modules and not heavy & set(modules)


@pytest.mark.parametrize(
    ("given", "read"), [("8k", 8000), ("8K", 8192), ("1.5k", 1500), ("auto", None), (-1, None)]
)
def test_the_context_is_read_as_vllm_reads_it(given, read):
    assert EngineArgs("m", max_model_len=given).max_model_len == read


def test_none_means_the_default():
    assert EngineArgs("m", dtype=None, seed=None, max_num_seqs=None) == EngineArgs("m")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_model_len", "lots"),
        ("max_model_len", 0),
        ("max_num_seqs", 0),
        ("max_num_batched_tokens", -4),
        ("threads", 1.5),
        ("dtype", "int3"),
        ("gpu_memory_utilization", 92),
        ("kv_cache_memory_bytes", 0),
        ("scheduling_policy", "random"),
        ("logprobs_mode", "raw"),
        ("speculative_config", "ngram"),
        ("kv_cache_dir", 3),
        ("quantization", "awq"),
        ("lora_target_modules", ["q_proj"]),
        ("runner", "draft"),
        ("convert", "reward"),
        ("task", "transcription"),
        ("nnodes", 2),
        ("load_format", "dummy"),
    ],
)
def test_a_bad_option_is_refused_by_name_before_the_model_is_sought(name, value):
    with invalid(name):
        LLM("no such model", **{name: value})


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="max_modle_len"):
        LLM("m", max_modle_len=5)


def test_gpu_options_are_accepted_with_one_log_line(tiny_folder, caplog):
    draft_model = {"method": "eagle", "model": "other", "num_speculative_tokens": 2}
    LLM(tiny_folder, tensor_parallel_size=4, enforce_eager=True, speculative_config=draft_model)
    (line,) = caplog.messages
    assert all(name in line for name in ("tensor_parallel_size", "enforce_eager", "speculative"))


@pytest.mark.parametrize(
    ("config", "speculation", "ignored"),
    [
        ({"method": "mtp"}, False, ["speculative_config (speculation is off)"]),
        ({"method": "mtp", "revision": "v1"}, True, ["speculative_config.revision"]),
        ({"method": "mtp", "revision": "v1", "model": "other"}, True, []),
    ],
)
def test_settings_for_drafts_that_cannot_apply_are_named(config, speculation, ignored):
    args = EngineArgs("m", speculative_config=config, speculation=speculation)
    assert args.ignored_options() == ignored


@pytest.mark.parametrize(
    "options", [{"dtype": "half"}, {"dtype": "float32", "quantization": "int8"}]
)
def test_the_log_names_the_types_that_run_in_place_of_those_asked_for(tiny_folder, caplog, options):
    llm = LLM(tiny_folder, skip_tokenizer_init=True, kv_cache_dtype="fp8", **options)
    cache, weights = caplog.messages
    assert "kv_cache_dtype (the KV cache is int16" in cache
    assert weights.endswith(f"run as {llm.llm_engine.info.weight_format}.")


def test_a_slow_load_shows_a_bar_on_a_terminal(tiny_folder, monkeypatch, capsys):
    def shows_a_bar(**options):
        LLM(tiny_folder, skip_tokenizer_init=True, **options)
        return "Loading weights" in capsys.readouterr().err

    monkeypatch.setattr("tokenmill.runner.build._QUIET_LOAD_SECONDS", 0)
    assert not shows_a_bar()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert shows_a_bar() and not shows_a_bar(use_tqdm_on_load=False)
    monkeypatch.setattr("tokenmill.runner.build._QUIET_LOAD_SECONDS", 1000)
    assert not shows_a_bar()


def test_speculative_config_sets_the_drafts():
    config = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2}
    args = EngineArgs("m", speculative_config=config)
    assert (args.max_draft_tokens, args.min_draft_match, args.ignored_options()) == (4, 2, [])
    assert (
        EngineArgs("m", speculation=False).max_draft_tokens == 0 < EngineArgs("m").max_draft_tokens
    )


def test_a_misspelt_key_of_speculative_config_is_reported():
    args = EngineArgs("m", speculative_config={"draft_model": "other"})
    assert args.ignored_options() == ["speculative_config.draft_model"]


def test_a_context_that_does_not_fit_shrinks_unless_it_was_asked_for(tiny_folder, caplog):
    llm = LLM(tiny_folder, num_gpu_blocks_override=4)
    assert llm.model_config.max_model_len == llm.llm_engine.model_config.max_model_len == 64
    assert "The context is 64 tokens" in caplog.text
    (choice,) = generate_one(llm, [5] * 60, greedy(None, ignore_eos=True)).outputs
    assert (len(choice.token_ids), choice.finish_reason) == (4, "length")
    with pytest.raises(ModelLoadError, match="64"):
        LLM(tiny_folder, num_gpu_blocks_override=4, max_model_len=65)
    with pytest.raises(ModelLoadError, match="at most 8192"):
        LLM(tiny_folder, max_model_len=8193)


def test_vllms_variable_sizes_the_cache(tiny_folder, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.25")
    info = LLM(tiny_folder).llm_engine.info
    assert info.num_blocks == 2**28 // info.block_bytes
    for name in ("VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_OMP_THREADS_BIND"):
        monkeypatch.setenv(name, "many")
        with invalid(name):
            LLM(tiny_folder)
        monkeypatch.delenv(name)


def test_generation_config_gives_defaults_and_end_tokens(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    published = {"temperature": 0.3, "max_new_tokens": 5, "eos_token_id": [2, 77]}
    (folder / "generation_config.json").write_text(json.dumps(published))
    llm = LLM(folder)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.3, max_tokens=5)
    assert len(generate_one(llm, "Hi", None).outputs[0].token_ids) == 5
    assert len(generate_one(llm, "Hi", SamplingParams()).outputs[0].token_ids) == 16

    llm = LLM(folder, generation_config="vllm", override_generation_config={"max_new_tokens": 3})
    assert llm.get_default_sampling_params() == SamplingParams(max_tokens=3)
    assert len(generate_one(llm, "Hi", greedy(50)).outputs[0].token_ids) == 3
    (choice,) = generate_one(llm, "Hi", greedy(logit_bias={77: 100})).outputs
    assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == ([77], "stop", 77)


def test_without_a_tokenizer_ids_still_work(tiny_folder, llm):
    expected = generate_one(llm, [5, 6, 7], greedy()).outputs[0].token_ids
    bare = LLM(tiny_folder, skip_tokenizer_init=True)
    (choice,) = generate_one(bare, [5, 6, 7], greedy()).outputs
    assert (choice.token_ids, choice.text) == (expected, "")
    with invalid("prompt", "skip_tokenizer_init"):
        bare.generate("text")


def test_end_tokens_can_be_replaced(tiny_folder, tmp_path):
    def ending(token, **options):
        llm = LLM(tiny_folder, skip_tokenizer_init=True, **options)
        (choice,) = generate_one(llm, [5], greedy(2, logit_bias={token: 100})).outputs
        return choice.finish_reason

    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 77}')
    assert (ending(2), ending(77)) == ("stop", "length")
    assert ending(77, generation_config=tmp_path) == "stop"
    override = {"override_generation_config": {"eos_token_id": [0, 77]}}
    assert (ending(2, **override), ending(77, **override)) == ("length", "stop")


def test_a_key_of_the_structured_outputs_config_that_is_not_read_is_named(tiny_folder, caplog):
    config = {"backend": "a", "disable_any_whitespace": 1}
    LLM(tiny_folder, skip_tokenizer_init=True, structured_outputs_config=config)
    assert "no effect here: structured_outputs_config.backend." in caplog.text
    with invalid("structured_outputs_config", "structured_outputs_config.reasoning_parser"):
        LLM(tiny_folder, structured_outputs_config={"reasoning_parser": "qwen3"})


def test_the_fingerprint_follows_what_can_change_an_answer(tiny_folder):
    def fingerprint(**options):
        return LLM(tiny_folder, skip_tokenizer_init=True, **options).llm_engine.info.fingerprint

    plain = fingerprint()
    backend = {"backend": "xgrammar"}
    assert fingerprint(threads=1, speculation=False, structured_outputs_config=backend) == plain
    changes = [
        {"quantization": "int8"},
        {"max_model_len": 100},
        {"num_gpu_blocks_override": 4},  # The context shrinks.
        {"logprobs_mode": "raw_logits"},
        {"override_generation_config": {"temperature": 0.5}},
        {"override_generation_config": {"eos_token_id": 7}},
        {"structured_outputs_config": {"disable_any_whitespace": True}},
    ]
    assert len({plain, *(fingerprint(**change) for change in changes)}) == 1 + len(changes)


def test_the_fingerprint_covers_the_tokenizer_and_the_template(tiny_folder, tmp_path):
    def fingerprint(**options):
        return LLM(tiny_folder, tokenizer=tmp_path, **options).llm_engine.info.fingerprint

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_folder / name, tmp_path)
    plain, with_template = fingerprint(), fingerprint(chat_template="{{ messages }}")
    definition = tmp_path / "tokenizer.json"
    definition.write_bytes(definition.read_bytes().replace(b"<reponame>", b"<repo-name>"))
    assert len({plain, with_template, fingerprint()}) == 3


def test_get_metrics_reads_as_in_vllm(make_llm):
    llm = make_llm(disable_log_stats=False)
    llm.generate([[5, 6, 7]] * 2, greedy(4, ignore_eos=True), use_tqdm=False)
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    labels = {"model_name": llm.model_config.model, "engine": "0"}
    assert metrics["vllm:generation_tokens"] == Counter("vllm:generation_tokens", labels, 8)
    assert metrics["vllm:num_requests_running"] == Gauge("vllm:num_requests_running", labels, 0)
    lengths = metrics["vllm:request_prompt_tokens"]
    assert isinstance(lengths, Histogram)
    assert (lengths.count, lengths.sum, lengths.buckets["2.0"], lengths.buckets["5.0"]) == (
        2,
        6,
        0,
        2,
    )
    with invalid("disable_log_stats"):
        make_llm(disable_log_stats=True).get_metrics()


def test_adapters_and_embeddings_are_refused(llm):
    with pytest.raises(UnsupportedError, match="LoRA"):
        llm.generate("Hi", lora_request=LoRARequest("name", 1, "path"))
    with pytest.raises(UnsupportedError, match="cannot embed texts: it generates text"):
        llm.embed("Hi")
    for name in ("reward", "collective_rpc", "start_profile"):
        with pytest.raises(UnsupportedError, match=name):
            getattr(llm, name)("Hi")
