"""A model's own drafting head: it saves steps, backs off when it misses, and changes no bit."""

import contextlib
import random
import re
import shutil
from unittest import mock

import numpy as np
import pytest

from tests.api.helpers import answer
from tests.support.gguf_model import quantized
from tests.support.refusal import refused
from tests.support.safetensors_file import safetensors_bytes
from tests.support.tiny_head import (
    HEAD_CONFIG,
    counting_tensors,
    gguf_tensors,
    random_tensors,
    write_head_gguf,
)
from tests.support.tiny_model import write_llama
from tokenmill import LLM, AsyncEngineArgs, EngineArgs, SamplingParams
from tokenmill.loading import budget
from tokenmill.loading.allotment import allot, allot_together, whole_need
from tokenmill.loading.facts import forms_of
from tokenmill.loading.fingerprint import cache_fingerprint
from tokenmill.loading.load import load, load_model
from tokenmill.loading.plan import plan, plan_together
from tokenmill.lora.request import LoRARequest
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.server.shelf.stocking import _planner_of

OPTIONS = {"skip_tokenizer_init": True, "threads": 1}
PROMPTS = [random.Random(length).choices(range(128), k=length) for length in (1, 40, 150)]


def params(max_tokens=60, **fields):
    fields = {"temperature": 0, "logprobs": 1, "seed": 3} | fields
    return SamplingParams(max_tokens=max_tokens, detokenize=False, ignore_eos=True, **fields)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return str(write_llama(tmp_path_factory.mktemp("counter"), HEAD_CONFIG, counting_tensors()))


@pytest.fixture(scope="module")
def misser(tmp_path_factory):
    return str(write_llama(tmp_path_factory.mktemp("misser"), HEAD_CONFIG, random_tensors()))


def loaded(folder, **options):
    return contextlib.closing(load_model(EngineArgs(str(folder), **OPTIONS | options)))


@contextlib.contextmanager
def drafting(folder, cost=0.05, row_cost=0.0, **options):
    """At a large model's costs, and with no n-grams. `guesses` has every first guess."""
    options["speculative_config"] = {"prompt_lookup_min": 64, **options.pop("config", {})}
    with loaded(folder, **options) as model:
        runner, draft, guesses = model.runner, model.runner.draft, {}
        runner.head = runner.head._replace(cost=cost, vocabulary_cost=0, row_cost=row_cost)
        runner.head = runner.head._replace(weights_per_byte=1)
        runner.free_rows = 6

        def watched(step):
            results = draft(step)
            llm.num_guesses += 1
            for chunk, drawn in zip(step.chunks, results, strict=True):
                if chunk.tokens in [s.choice.tokens for s in running(llm)]:
                    guesses[tuple(chunk.tokens)] = drawn
            return results

        runner.draft = watched
        llm = LLM.from_engine_args(EngineArgs(folder, **OPTIONS | options), model)
        llm.guesses, llm.num_guesses = guesses, 0
        yield llm
        assert not any(llm.llm_engine.ledger())
        drafter = llm.llm_engine._engine.scheduler.drafters[-1]
        assert not drafter._followers and not drafter._kept


def running(llm):
    return llm.llm_engine._engine.scheduler.queue.running


def answers(llm, prompts, params, **options):
    return list(map(answer, llm.generate(prompts, params, use_tqdm=False, **options)))


def counters(llm):
    return llm.llm_engine.stats().counters


@pytest.mark.parametrize(
    "params",
    [params(), params(n=2, temperature=0.9, presence_penalty=0.5)],
    ids=["greedy", "sampled"],
)
def test_drafts_are_kept_and_change_no_bit(counter, params):
    plain = LLM(counter, speculation=False, **OPTIONS)
    expected = answers(plain, PROMPTS, params)
    with drafting(counter) as llm:
        assert llm.llm_engine.info.fingerprint == plain.llm_engine.info.fingerprint
        assert [answers(llm, [prompt], params)[0] for prompt in PROMPTS] == expected
        if params.n == 1:
            assert counters(llm).accepted_draft_tokens == counters(llm).draft_tokens
            assert counters(llm).steps < 3 * 60 / 3.5
        assert counters(llm).accepted_draft_tokens > 60
        assert answers(llm, PROMPTS, params) == expected


def test_it_drafts_with_no_setting_at_all(tmp_path):
    config = HEAD_CONFIG | {"num_hidden_layers": 16, "layer_types": HEAD_CONFIG["layer_types"] * 8}
    llm = LLM(str(write_llama(tmp_path, config, counting_tensors(config))), **OPTIONS)
    llm.generate([[5]], params(), use_tqdm=False)
    has_free_rows = llm.llm_engine._model.runner.free_rows > 1
    assert (counters(llm).accepted_draft_tokens > 20) == has_free_rows


@pytest.mark.parametrize(
    ("options", "event"),
    [
        ({}, "prefix_cache_hits"),
        ({"max_num_batched_tokens": 16}, "forks"),
        ({"num_gpu_blocks_override": 26, "max_model_len": 256}, "preemptions"),
    ],
)
def test_its_guesses_do_not_depend_on_how_the_cache_was_filled(counter, options, event):
    """Their logprobs show every entry of the head's layer, and the state that it started from."""
    prompts, sampled = [PROMPTS[2], [*PROMPTS[2][:140], 7]], params(90, n=2, temperature=1.0)
    config = {"num_speculative_tokens": 1}
    with drafting(counter, cost=0, config=config, enable_prefix_caching=False) as llm:
        expected = [answers(llm, [prompt], sampled)[0] for prompt in prompts]
        alone = llm.guesses
    with drafting(counter, cost=0, config=config, **options) as llm:
        assert [answers(llm, [prompt], sampled)[0] for prompt in prompts] == expected
        assert answers(llm, prompts, sampled) == expected
        assert getattr(counters(llm), event)
        both = llm.guesses.keys() & alone.keys()
        assert len(both) > 100 and all(llm.guesses[each] == alone[each] for each in both)


def test_its_layer_comes_back_from_the_disk_and_is_kept_apart_there(counter, tmp_path):
    seen = []
    for _ in range(2):
        with drafting(counter, kv_cache_dir=str(tmp_path)) as llm:
            seen.append((answers(llm, PROMPTS[2:], params()), llm.guesses))
            hits = counters(llm).prefix_cache_hits
    assert hits and seen[0] == seen[1]
    with loaded(counter) as model, loaded(counter, speculation=False) as plain:
        assert cache_fingerprint(model.runner) != cache_fingerprint(plain.runner)


def test_only_the_end_of_a_prompt_is_covered_with_exact_states(counter):
    skimmed = {}
    for max_tokens in 1, 4, 60:
        with drafting(counter, max_num_batched_tokens=50) as llm:
            runner = llm.llm_engine._model.runner
            with mock.patch.object(runner, "run", wraps=runner.run) as run:
                llm.generate(PROMPTS[2:], params(max_tokens), use_tqdm=False)
        chunks = (chunk for call in run.call_args_list for chunk in call.args[0].chunks)
        skimmed[max_tokens] = max((chunk.end for chunk in chunks if chunk.skims), default=0)
    assert skimmed[1] == 150 and 50 < skimmed[4] <= 150 - 3 * 16 and skimmed[60] == 0


def test_it_scores_the_common_ids_and_those_near_the_sequences_own(tmp_path):
    config = HEAD_CONFIG | {"vocab_size": 40000, "tie_word_embeddings": True}
    with drafting(str(write_llama(tmp_path, config, random_tensors(config)))) as llm:
        drafter = llm.llm_engine._engine.scheduler.drafters[-1]
        with mock.patch.object(drafter, "_run", wraps=drafter._run) as run:
            llm.generate([[5, 35000, 39999]], params(3, allowed_token_ids=[7]), use_tqdm=False)
    (chunk,) = run.call_args.args[0].chunks
    assert chunk.vocabulary == [0, 32768, 34816, 35072, 39936, 40000]


def test_an_adapter_changes_the_model_alone(counter, tmp_path):
    random, module = np.random.default_rng(0), "base_model.model.model.layers.1.mlp.down_proj"
    shapes = {"A": (4, 160), "B": (128, 4)}
    tensors = {f"{module}.lora_{n}.weight": random.normal(0, 0.1, s) for n, s in shapes.items()}
    (tmp_path / "adapter_model.safetensors").write_bytes(safetensors_bytes(tensors, "F32"))
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    adapter = {"lora_request": LoRARequest("own", 1, str(tmp_path))}
    plain = LLM(counter, speculation=False, enable_lora=True, **OPTIONS)
    expected = answers(plain, PROMPTS[1:2], params(), **adapter)
    assert expected != answers(plain, PROMPTS[1:2], params())
    with drafting(counter, enable_lora=True) as llm:
        assert answers(llm, PROMPTS[1:2], params(), **adapter) == expected
        assert counters(llm).accepted_draft_tokens > 30


def test_a_head_that_always_misses_is_hardly_run(misser):
    with drafting(misser, cost=0.1) as llm:
        for prompt in PROMPTS * 2:
            llm.generate([prompt], params(200), use_tqdm=False)
    spent = 0.1 * llm.num_guesses + 0.1 * counters(llm).draft_tokens
    assert 0 < spent < 0.04 * counters(llm).steps


def test_it_drafts_again_once_its_guesses_are_right_again(counter):
    with drafting(counter) as llm:
        llm.llm_engine._engine.scheduler.drafters[-1]._usual[False] = 0.0
        llm.generate(PROMPTS[:1], params(100), use_tqdm=False)
        assert counters(llm).accepted_draft_tokens > 50


def test_crowds_and_costly_rows_get_no_drafts(counter):
    with drafting(counter) as llm:
        llm.generate([PROMPTS[0]] * 6, params(), use_tqdm=False)
        assert llm.num_guesses == 0
    with drafting(counter, row_cost=0.95) as llm:
        llm.generate(PROMPTS[:1], params(), use_tqdm=False)
        assert counters(llm).draft_tokens == 0


@pytest.mark.parametrize("method", ["mtp", "qwen3_next_mtp"])
def test_vllms_settings_bound_the_drafts(counter, method):
    config = {"method": method, "num_speculative_tokens": 2, "max_model_len": 32}
    with drafting(counter, config=config) as llm:
        llm.generate(PROMPTS[:1], params(), use_tqdm=False)
        assert counters(llm).draft_tokens == 2 * counters(llm).drafts > 0
        assert max(map(len, llm.guesses)) in range(30, 33)


@pytest.mark.parametrize(
    "options", [{"speculation": False}, {"speculative_config": {"method": "ngram"}}]
)
def test_it_is_not_loaded_if_it_is_not_wanted(counter, options):
    with loaded(counter) as model, loaded(counter, **options) as plain:
        assert model.runner.head and not plain.runner.head
        assert plain.runner.weight_bytes < model.runner.weight_bytes


@pytest.mark.parametrize("lacking", ["mtp.", "mtp.norm"])
def test_a_model_that_lacks_it_runs_unless_it_was_asked_for(tmp_path, lacking, caplog):
    tensors = {name: x for name, x in random_tensors().items() if not name.startswith(lacking)}
    with loaded(write_llama(tmp_path, HEAD_CONFIG, tensors)) as model:
        assert model.runner.head is None
    assert ("mtp.norm.weight" in caplog.text) == (lacking == "mtp.norm")
    with refused("has none" if lacking == "mtp." else "mtp.norm.weight"):
        LLM(str(tmp_path), speculative_config={"method": "mtp"}, **OPTIONS)


def test_its_format_is_the_one_asked_for_or_is_refused(counter, tmp_path):
    sizes = []
    ignored = {"method": "eagle", "quantization": "fp8"}
    for config in ignored, {"quantization": "int8"}, {"quantization": "int4"}:
        with loaded(counter, speculative_config=config) as model:
            sizes.append(model.runner.weight_bytes)
    assert sizes[0] == sizes[1] > sizes[2]
    stored = gguf_tensors(random_tensors(), HEAD_CONFIG)
    stored["blk.2.ffn_up.weight"] = quantized(stored["blk.2.ffn_up.weight"], "Q4_0")
    path = write_head_gguf(tmp_path / "model.gguf", HEAD_CONFIG, stored)
    with refused("drafting head", "already quantised"):
        loaded(path, speculative_config={"quantization": "int4"})


def test_it_guesses_under_a_constraint_and_changes_no_bit(tiny_folder, tmp_path):
    config = HEAD_CONFIG | {"vocab_size": 49152, "tie_word_embeddings": True}
    folder = str(
        write_llama(shutil.copytree(tiny_folder, tmp_path / "own"), config, random_tensors(config))
    )
    constraint = StructuredOutputsParams(regex="[a-z ]{200}")
    asked = SamplingParams(max_tokens=30, seed=1, logprobs=1, structured_outputs=constraint)
    expected = answers(LLM(folder, speculation=False, threads=1), ["The mill"], asked)
    with drafting(folder, skip_tokenizer_init=False) as llm:
        assert answers(llm, ["The mill"], asked) == expected
        text = llm.get_tokenizer().decode([drawn.token for drawn in llm.guesses.values()])
        assert re.fullmatch("[a-z ]+", text)


def test_a_head_that_turns_out_damaged_does_not_stop_the_model(tmp_path, caplog):
    stored = gguf_tensors(random_tensors(), HEAD_CONFIG)
    damaged = stored["blk.2.ffn_up.weight"] = quantized(stored["blk.2.ffn_up.weight"], "Q8_0")
    damaged.data[0, :2] = 255  # The first scale becomes NaN.
    path = write_head_gguf(tmp_path / "model.gguf", HEAD_CONFIG, stored)
    with loaded(path) as model:
        assert model.runner.head is None and "without its drafting head" in caplog.text
    with refused("damaged"):
        LLM(str(path), speculative_config={"method": "mtp"}, **OPTIONS)


@pytest.mark.parametrize("name", ["fc", "layers.0.self_attn.k_proj", "layers.0.mlp.up_proj"])
def test_a_head_that_overflows_changes_no_answer(misser, tmp_path, name):
    tensors = random_tensors()
    tensors[f"mtp.{name}.weight"][:] = 3e38
    expected = answers(LLM(misser, speculation=False, **OPTIONS), PROMPTS[1:], params(20))
    with drafting(str(write_llama(tmp_path, HEAD_CONFIG, tensors))) as llm:
        assert answers(llm, PROMPTS[1:], params(20)) == expected and llm.num_guesses


def test_it_gives_way_where_it_would_shorten_the_context(counter, caplog):
    with loaded(counter, speculation=False) as plain:
        size = 20 * plain.runner.block_bytes
    with loaded(counter, speculation=False, kv_cache_memory_bytes=size) as plain:
        fingerprint = plain.info.fingerprint
    with loaded(counter, kv_cache_memory_bytes=size) as model:
        assert model.runner.head is None and model.info.fingerprint == fingerprint
    assert "without its drafting head" in caplog.text


def test_it_gives_way_where_the_weights_alone_fit(counter, monkeypatch):
    need = plan(EngineArgs(counter, speculation=False, **OPTIONS)).memory_need()
    memory = budget.MemoryBudget(budget.WORKING_BYTES + need.weights + need.context_cache)
    monkeypatch.setattr(budget, "memory_budget", lambda *_: memory)
    with loaded(counter, gpu_memory_utilization=1.0) as model:
        assert model.runner.head is None and model.runner.max_model_len == 512


def with_memory(monkeypatch, num_bytes):
    monkeypatch.setattr(budget, "memory_budget", lambda *_: budget.MemoryBudget(num_bytes))


def started(planned):
    with contextlib.closing(load(planned)) as model:
        return model.info.has_draft_head, model.runner.max_model_len, model.info.fingerprint


def test_a_long_context_that_memory_has_cut_is_cut_no_further(tmp_path, monkeypatch):
    config = HEAD_CONFIG | {"max_position_embeddings": 2**18}
    folder = str(write_llama(tmp_path, config, random_tensors()))
    options = OPTIONS | {"gpu_memory_utilization": 1.0}
    own, plain = (plan(EngineArgs(folder, speculation=on, **options)) for on in (True, False))
    with_memory(monkeypatch, budget.WORKING_BYTES + plain.memory_need().context_cache // 2)
    assert started(own) == started(plain)
    asked = plan(EngineArgs(folder, speculative_config={"method": "mtp"}, **options))
    has_head, context, _ = started(asked)
    assert has_head and 32768 < context < started(plain)[1]


def test_it_leaves_a_tower_its_room(counter, monkeypatch):
    own = plan(EngineArgs(counter, gpu_memory_utilization=1.0, **OPTIONS))
    need = own.memory_need()
    with_memory(monkeypatch, budget.WORKING_BYTES + need.weights + need.context_cache + 1000)
    assert started(own.with_options(later_bytes=1000))[0]
    assert not started(own.with_options(later_bytes=1001))[0]


def test_models_that_start_together_keep_their_contexts(tmp_path, monkeypatch):
    config = HEAD_CONFIG | {"max_position_embeddings": 4096}
    folder, kept = str(write_llama(tmp_path, config, random_tensors())), set()
    options = OPTIONS | {"gpu_memory_utilization": 1.0, "max_num_seqs": 1}
    own, plain = (EngineArgs(folder, speculation=on, **options) for on in (True, False))
    need = plan(plain).memory_need()
    for cache in need.least_cache, need.context_cache, 4 * need.context_cache:
        with_memory(monkeypatch, 2 * (budget.WORKING_BYTES + need.weights + cache))
        ours, theirs = (list(map(started, plan_together([it, plain]))) for it in (own, plain))
        assert [each[1:] for each in ours] == [each[1:] for each in theirs]
        kept.add(ours[0][0])
    assert kept == {True, False}


def test_a_given_cache_that_is_too_small_for_it_stops_no_model(counter):
    options = OPTIONS | {"max_model_len": 512}
    size = plan(EngineArgs(counter, speculation=False, **options)).memory_need().context_cache
    own = EngineArgs(counter, kv_cache_memory_bytes=size, **options)
    for planned in plan(own), allot(plan(own), 2**30).plan, *plan_together([own, own]):
        assert started(planned)[:2] == (False, 512)


@pytest.mark.parametrize("had_head", [False, True])
def test_a_restart_gives_a_model_the_head_that_it_had(counter, had_head):
    args = AsyncEngineArgs(counter, **OPTIONS)
    first = plan(args) if had_head else plan(args).without_head()
    with contextlib.closing(load(first)) as model:
        served = mock.Mock(llm=mock.Mock(args=args, info=model.info, model_config=model.config))
    assert started(_planner_of(served, None)().plan) == (had_head, 512, model.info.fingerprint)


def test_it_is_no_part_of_the_least_memory_unless_it_was_asked_for(counter):
    own, plain, asked = (
        forms_of(plan(EngineArgs(counter, **options, **OPTIONS)))[0].least_bytes
        for options in ({}, {"speculation": False}, {"speculative_config": {"method": "mtp"}})
    )
    assert own == plain < asked


@pytest.mark.parametrize("leaves_half", [None, False, True])
def test_on_a_shelf_it_is_counted_and_changes_no_context(counter, leaves_half):
    def take(planned, room):
        if leaves_half is None:
            return allot(planned, room)
        return allot_together([planned], room, leaves_half=leaves_half)[0]

    own, plain = (plan(EngineArgs(counter, speculation=on, **OPTIONS)) for on in (True, False))
    least, kept = allot(plain, 2**30).num_bytes - plain.memory_need().wanted_cache, set()
    for room in (*range(least + 2**18, least + 2**21, 2**17), 2**30):
        with_head, alone = take(own, room), take(plain, room)
        assert with_head.context == alone.context
        held = whole_need(with_head.plan).weights + with_head.plan.options.kv_cache_memory_bytes
        assert held <= with_head.num_bytes <= room
        if leaves_half:  # The contexts of the models on demand follow from the rest.
            assert with_head.num_bytes == alone.num_bytes
        kept.add(with_head.plan.has_optional_head)
    assert kept == {True, False}


def test_on_a_shelf_a_damaged_one_leaves_the_context_that_was_listed(tmp_path):
    config = HEAD_CONFIG | {"max_position_embeddings": 2**16}
    stored = gguf_tensors(random_tensors(), config)
    stored["blk.2.ffn_up.weight"] = quantized(stored["blk.2.ffn_up.weight"], "Q8_0")
    stored["blk.2.ffn_up.weight"].data[0, :2] = 255
    own = plan(EngineArgs(str(write_head_gguf(tmp_path / "m.gguf", config, stored)), **OPTIONS))
    share = allot(own, whole_need(own).weights + 2**24)
    assert share.plan.has_optional_head and share.context < 2**16
    assert started(share.plan)[:2] == (False, share.context)
