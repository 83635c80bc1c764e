"""A Gemma 4 with its assistant: where that is found, what it saves, and that no bit changes."""

import json
import logging

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from tests.api.helpers import answer, generate_one
from tests.checkpoint.conftest import hub  # noqa: F401
from tests.checkpoint.mock_hub import recent_client
from tests.models.towers.test_gemma import IMAGE_ID, LARGE, PICTURES
from tests.models.towers.test_gemma import save as save_seeing_gemma
from tests.support.refusal import refused
from tests.support.safetensors_file import safetensors_bytes
from tests.support.stores import put_in_store
from tests.support.tiny_gemma import SIZE, WINDOW, assistant_shapes, write_assistant, write_gemma
from tests.support.tiny_model import SMALLEST_CONFIG, write_llama
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.loading.catalog import Catalog
from tokenmill.loading.facts import facts_of
from tokenmill.loading.load import load_model
from tokenmill.loading.plan import plan
from tokenmill.loading.pulling import pull
from tokenmill.loading.removal import plan_removal
from tokenmill.lora.request import LoRARequest
from tokenmill.sampling_params import StructuredOutputsParams

OPTIONS = {"skip_tokenizer_init": True, "threads": 1, "max_model_len": 256}
OFFICIAL = "google/gemma-4-E2B-it"
PROMPTS = [np.random.default_rng(n).integers(SIZE, size=n).tolist() for n in (1, 9, 3 * WINDOW)]
GREEDY = SamplingParams(temperature=0, max_tokens=70, logprobs=1, detokenize=False)
SAMPLED = SamplingParams(
    n=2, seed=3, temperature=0.4, max_tokens=50, logprobs=0, presence_penalty=0.2, detokenize=False
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in "HF_HUB_CACHE", "OLLAMA_MODELS", "TOKENMILL_PACK_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def gemma(tmp_path):
    return write_gemma(tmp_path / "gemma")


def args(model, **options):
    return EngineArgs(str(model), **OPTIONS | options)


def naming(assistant, method="mtp"):
    return {"speculative_config": {"model": str(assistant), "method": method}}


def assistant_file(model, **options):
    """The file that a plan takes its head from."""
    head = plan(args(model, **options)).program.draft_head
    return head and head.draft.ops[-1].head.path


def has_head(model, **options):
    loaded = load_model(args(model, **options))
    loaded.close()
    return loaded.runner.head is not None


def answers(llm, prompts, params):
    return list(map(answer, llm.generate(prompts, params, use_tqdm=False)))


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("suffix", "reads", "centroids"),
    [("", "token", False), ("", "state", True), (".gguf", "state", False)],
)
@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_guesses_are_kept_and_change_no_bit(tmp_path, suffix, reads, centroids, params):
    model = write_gemma(tmp_path / f"gemma{suffix}")
    plain = LLM(str(model), speculation=False, **OPTIONS)
    expected = answers(plain, PROMPTS, params)
    assistant = write_assistant(tmp_path / f"other{suffix}", reads, centroids)
    llm = LLM(str(model), **naming(assistant, method=None), **OPTIONS)
    assert [answers(llm, [prompt], params)[0] for prompt in PROMPTS] == expected
    counters = llm.llm_engine.stats().counters
    assert counters.accepted_draft_tokens > 0.2 * len(PROMPTS) * params.n * params.max_tokens
    assert counters.draft_tokens > counters.accepted_draft_tokens
    assert answers(llm, PROMPTS, params) == expected  # Together, and from the prefix cache.


@pytest.mark.parametrize("temperature", [0, 0.4])
def test_rules_that_may_leave_the_centroids_no_token(gemma, temperature):
    tokens = ["</s>", *sorted(ByteLevel.alphabet())[: SIZE - 1]]
    tokenizer = Tokenizer(BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:1])
    tokenizer.save(str(gemma / "tokenizer.json"))
    (gemma / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    write_assistant(gemma.with_name("gemma-assistant"), centroids=True)
    options = OPTIONS | {"skip_tokenizer_init": False}
    plain, llm = (LLM(str(gemma), speculation=on, **options) for on in (False, True))
    regex = StructuredOutputsParams(regex="([a-z]{6}[0-1]{2}){6}")
    for rule in {"structured_outputs": regex}, {"allowed_token_ids": [7, 90]}:
        params = SamplingParams(temperature=temperature, seed=1, max_tokens=50, logprobs=0, **rule)
        for prompt in PROMPTS:
            assert answers(llm, [prompt], params) == answers(plain, [prompt], params)
    assert llm.llm_engine.stats().counters.accepted_draft_tokens > 20


def test_one_that_always_misses_soon_gets_no_rows(gemma, tmp_path):
    write_assistant(tmp_path / "gemma-assistant", "nothing")
    llm = LLM(str(gemma), speculative_config={"prompt_lookup_min": 64}, **OPTIONS)
    drafted = []
    for prompt in PROMPTS * 2:
        llm.generate([prompt], GREEDY, use_tqdm=False)
        drafted.append(llm.llm_engine.stats().counters.draft_tokens)
    assert drafted[0] > 0 and drafted[-1] - drafted[1] < 0.05 * 4 * GREEDY.max_tokens


@pytest.mark.parametrize("method", [None, "mtp", "gemma4_mtp", "draft_model"])
@pytest.mark.parametrize("name", ["other", "other.gguf"])
def test_vllms_ways_to_name_one(gemma, tmp_path, method, name):
    assistant = write_assistant(tmp_path / name)
    planned = plan(args(gemma, **naming(assistant, method)))
    assert planned.program.draft_head and not planned.has_optional_head and planned.draft is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 256}, "a vocabulary of 256, not 128"),
        ({"head_dim": 64}, "a sliding head size of 64, not 32"),
        ({"global_head_dim": 32}, "a full head size of 32, not 64"),
        ({"num_key_value_heads": 2}, "sliding KV heads of 2, not 1"),
    ],
)
def test_a_mismatch_is_refused_if_asked_for_and_else_left_out(gemma, caplog, changes, cause):
    assistant = write_assistant(gemma.with_name("gemma-assistant"), **changes)
    for options in naming(assistant), {"speculative_config": {"method": "mtp"}}:
        with refused(f"{assistant} cannot draft for {gemma}", cause):
            plan(args(gemma, **options))
    assert not has_head(gemma) and cause in caplog.text


def test_other_wrong_pairs_are_refused(gemma, tmp_path):
    assistant, llama = write_assistant(tmp_path / "a"), write_llama(tmp_path / "l", SMALLEST_CONFIG)
    with refused(f"{assistant} cannot draft for {llama}", "only a Gemma 4"):
        plan(args(llama, **naming(assistant, None)))
    with refused(f"{llama} cannot draft", "no assistant of Gemma 4"):
        plan(args(gemma, **naming(llama)))
    config = assistant / "config.json"
    config.write_text(config.read_text().replace('ne_hidden_size": 128', 'ne_hidden_size": 1536'))
    with refused("a width of 1536, not 128"):
        plan(args(gemma, **naming(assistant)))
    for alone in assistant, write_assistant(tmp_path / "a.gguf"):
        with refused("it is an assistant", "speculative_config"):
            plan(args(alone))


@pytest.mark.parametrize("damage", ["cut", "nan", "order"])
def test_a_damaged_one_stops_only_those_who_ask_for_it(gemma, caplog, damage):
    file = write_assistant(gemma.with_name("gemma-assistant"), centroids=True) / "model.safetensors"
    assert has_head(gemma) and not has_head(gemma, speculation=False)
    data = file.read_bytes()
    end = {"cut": 0, "nan": -2, "order": -2 - 16 * SIZE * 2}[damage]  # The centroids come last.
    file.write_bytes(data[:-9] if damage == "cut" else data[:end] + b"\xff\x7f" + data[end:][2:])
    assert not has_head(gemma) and "without its drafting head" in caplog.text
    with refused(str(file)):
        load_model(args(gemma, **naming(file.parent)))


@pytest.mark.parametrize(
    ("others", "found"),
    [
        (["mtp-gemma-4-E2B-it.gguf", "MTP/mtp-gemma-4-E2B-it-Q4_0.gguf"], 0),
        (["MTP/mtp-gemma-4-E2B-it-BF16.gguf", "MTP/mtp-gemma-4-E2B-it-Q4_0.gguf"], 1),
        (["mtp-gemma-4-E4B-it.gguf", "gemma-4-E2B-it-assistant-Q8_0.gguf", "llama.gguf"], 1),
        (["mtp-model.gguf"], 0),
        (["mtp-gemma-4-E4B-it.gguf", "gemma-4-E4B-it-Q4_K_M.gguf"], None),
        (["dflash-gemma-4-E2B-it.gguf"], None),
    ],
)
def test_a_file_beside_the_model(tmp_path, others, found):
    model = write_gemma(tmp_path / "files/gemma-4-E2B-it-qat-UD-Q4_K_XL.gguf")
    paths = [write_assistant(model.parent / name) for name in others]
    assert assistant_file(model) == (None if found is None else paths[found])


def test_a_layer_in_the_store_of_ollama(tmp_path):
    model, draft = write_gemma(tmp_path / "m.gguf"), write_assistant(tmp_path / "d.gguf")
    store = tmp_path / "store"
    put_in_store(store, "registry.ollama.ai/library/gemma4/latest", model=model, draft=draft)
    entry = Catalog(ollama_stores=[store]).find("gemma4")
    assert assistant_file(entry.ollama.weights).read_bytes() == draft.read_bytes()


@pytest.fixture(params=["safetensors", "gguf"])
def published(request, hub, tmp_path):  # noqa: F811
    """A model's name, and the file of its assistant."""
    if request.param == "gguf":
        write_gemma(tmp_path / "files/gemma-Q4_0.gguf")
        write_assistant(tmp_path / "files/MTP/mtp-gemma-Q8_0.gguf")
        write_gemma(tmp_path / "files/gemma-coding-assistant-Q8_0.gguf")
        hub.publish("mill/gemma-GGUF", files_of(tmp_path / "files"))
        return "mill/gemma-GGUF", "MTP/mtp-gemma-Q8_0.gguf"
    hub.publish(OFFICIAL, files_of(write_gemma(tmp_path / "files")))
    files = files_of(write_assistant(tmp_path / "other", centroids=True))
    files["model-00001-of-00001.safetensors"] = files.pop("model.safetensors")
    hub.publish(f"{OFFICIAL}-assistant", files)
    return OFFICIAL, "model-00001-of-00001.safetensors"


@recent_client
def test_it_is_downloaded_with_its_model_and_then_needs_no_hub(hub, published):  # noqa: F811
    name, file = published
    assert has_head(name) and hub.downloads.count(file) == 1
    assert sum(each.endswith((".gguf", ".safetensors")) for each in hub.downloads) == 2
    hub.requests.clear()
    assert has_head(name) and hub.requests == []


@recent_client
@pytest.mark.parametrize("by", ["pull", "method"])
def test_a_cached_model_does_not_ask_for_it(hub, published, caplog, by):  # noqa: F811
    name, file = published
    assert not has_head(name, speculation=False) and file not in hub.downloads
    hub.requests.clear()
    with caplog.at_level(logging.INFO, "tokenmill"):
        assert not has_head(name) and hub.requests == []
    assert f"tokenmill pull {name}" in caplog.text
    if by == "pull":
        assert file in pull(args(name))
    else:
        assert has_head(name, speculative_config={"method": "mtp"})
    assert has_head(name)


@recent_client
def test_a_refused_download_leaves_the_model_as_it_was(hub, published):  # noqa: F811
    name, file = published
    hub.refused_files.add(file)
    assert not has_head(name)
    hub.requests.clear()
    assert not has_head(name) and hub.requests == []
    with refused("403"):
        load_model(args(name, speculative_config={"method": "mtp"}))


def test_nothing_is_downloaded_for_a_model_that_is_too_large(hub, published, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tokenmill.runner.host.total_memory", lambda: 1000)
    with refused("needs at least"):
        pull(args(published[0]))
    assert not any(each.endswith((".gguf", ".safetensors")) for each in hub.downloads)


@recent_client
def test_show_counts_it_in_the_download(hub, published, tmp_path):  # noqa: F811
    name, file = published
    own, plain = (facts_of(args(name, speculation=on)) for on in (True, False))
    stored = tmp_path / ("files" if file.endswith(".gguf") else "other")
    stored /= file if file.endswith(".gguf") else "model.safetensors"
    assert own.download_bytes - plain.download_bytes == stored.stat().st_size
    assert own.forms == plain.forms
    assert not any(each.endswith((".gguf", ".safetensors")) for each in hub.downloads)


def test_only_the_publishers_repository_is_looked_for(hub, gemma):  # noqa: F811
    for name in OFFICIAL, "mill/gemma-4-E2B-it":
        hub.publish(name, files_of(gemma))
        assert not has_head(name)
    asked = [path for path in hub.requests if "-assistant" in path]
    assert asked == [f"/api/models/{OFFICIAL}-assistant/revision/main"]


@recent_client
@pytest.mark.parametrize("published", ["gguf"], indirect=True)
def test_a_drafter_is_no_model_of_its_own_and_is_removed_with_its_model(published):
    name, file = published
    assert file in pull(args(name))
    catalog = Catalog()
    assert [entry.name for entry in catalog.scan()] == [f"{name}:Q4_0"]
    plan_removal(catalog, name).execute()
    assert not list(catalog.folder.glob("models--*"))


def test_with_a_picture_or_an_adapter_no_bit_changes(tmp_path):
    (folder := tmp_path / "gemma").mkdir()
    save_seeing_gemma(folder, "31B")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    config = LARGE | {"hidden_size": 32, "vocab_size": text["vocab_size"]}
    config |= {"model_type": "gemma4_assistant", "backbone_hidden_size": 128}
    random, shapes = np.random.default_rng(0), assistant_shapes(config)
    tensors = {name: random.normal(0, shape[-1] ** -0.5, shape) for name, shape in shapes.items()}
    write_llama(tmp_path / "gemma-assistant", config, tensors)
    change = random.normal(0, 0.2, (128, 4))
    module = "base_model.model.model.language_model.layers.0.self_attn.o_proj"
    tensors = {f"{module}.lora_A.weight": change[:64].T, f"{module}.lora_B.weight": change}
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_model.safetensors").write_bytes(safetensors_bytes(tensors))
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    prompt = {"prompt_token_ids": [9, IMAGE_ID, 10], "multi_modal_data": {"image": PICTURES[0]}}
    # The bias, toward the digits 1 and 2, makes most guesses right whatever the weights.
    biased = {"seed": 1, "max_tokens": 40, "logprobs": 1, "logit_bias": {24: 12, 25: 10}}
    cases = [
        (prompt, SamplingParams(**biased), None),
        ([9, 10], SamplingParams(**biased), LoRARequest("a", 1, str(adapter))),
    ]
    options = {"threads": 1, "max_model_len": 512, "enable_lora": True}
    options["speculative_config"] = {"prompt_lookup_min": 50}
    plain, llm = (LLM(str(folder), speculation=on, **options) for on in (False, True))
    for prompt, params, lora in cases:
        accepted = llm.llm_engine.stats().counters.accepted_draft_tokens
        theirs, ours = (
            generate_one(it, [prompt], params, lora_request=lora) for it in (plain, llm)
        )
        assert answer(ours) == answer(theirs)
        assert llm.llm_engine.stats().counters.accepted_draft_tokens > accepted
