"""The prefix cache on disk: whatever happens to its folder costs time, and never an answer."""

import contextlib
import errno
import os
import random
import shutil
import stat
from collections import Counter
from unittest import mock

import pytest

from tests.api.helpers import answer, greedy
from tests.models.cases import CASES
from tests.models.conftest import save_random_model
from tests.support.disk_crowd import run_crowd
from tests.support.refusal import refused
from tokenmill import LLM, EngineArgs
from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.records import Counters
from tokenmill.loading import load_model
from tokenmill.runner import disk
from tokenmill.runner.disk import FOLDER, DiskStore

PROMPT = random.Random(0).choices(range(3, 200), k=110)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    cases = ("llama2", "llama-dynamic", "mistral", "gemma3", "qwen3.5")
    return {
        case: save_random_model(tmp_path_factory.mktemp("model"), CASES[case], "bfloat16").folder
        for case in cases
    }


@pytest.fixture
def run(folders, tmp_path):
    """Starts an engine for one request. Returns the answer and its cached tokens."""

    def run(case="llama2", prompt=PROMPT, salt=None, **options):
        options = {"kv_cache_dir": tmp_path, "skip_tokenizer_init": True} | options
        args = EngineArgs(str(folders[case]), **options)
        with contextlib.closing(load_model(args)) as model:
            llm, params = LLM.from_engine_args(args, model), greedy(logprobs=2, detokenize=False)
            request = {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})
            (output,) = llm.generate(request, params, use_tqdm=False)
            assert llm.ledger().kv_blocks == 0
        return answer(output), output.num_cached_tokens

    return run


def files(tmp_path):
    return sorted((tmp_path / FOLDER).iterdir(), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("case", ["llama2", "gemma3", "qwen3.5"])
def test_a_new_engine_resumes_from_the_disk_with_the_same_bits(run, tmp_path, case):
    expected, num_cached = run(case)
    assert num_cached == 0 and run(case) == (expected, 96)
    longer = PROMPT + PROMPT[:5]
    assert run(case, longer) == (run(case, longer, kv_cache_dir=None)[0], 96)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / FOLDER, *files(tmp_path)]}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("case", ["llama2", "gemma3", "qwen3.5"])
def test_a_crowd_in_a_small_pool_gets_the_answers_given_alone(folders, case):
    counts = sum((run_crowd(folders[case], seed) for seed in range(2)), Counter())
    assert counts["wrong"] == 0 and counts["right"] > 200
    assert counts["preemptions"] and counts["forks"] and counts["cached tokens"]


def test_a_file_of_the_first_format_is_never_read(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(disk, "FORMAT_VERSION", 1)
        expected, _ = run()
    assert [run(), run()] == [(expected, 0), (expected, 96)]


def test_a_reset_deletes_the_files_of_its_own_model_and_sleep_keeps_them(run, folders, tmp_path):
    run("mistral")
    of_another = set(files(tmp_path))
    args = EngineArgs(str(folders["llama2"]), kv_cache_dir=tmp_path, skip_tokenizer_init=True)
    with contextlib.closing(load_model(args)) as model:
        llm = LLM.from_engine_args(args, model)

        def num_cached():
            request, params = {"prompt_token_ids": PROMPT}, greedy(detokenize=False)
            return llm.generate(request, params, use_tqdm=False)[0].num_cached_tokens

        num_cached()
        model.store.flush()
        llm.sleep()
        llm.wake_up()
        assert num_cached() == 96
        assert llm.reset_prefix_cache() and set(files(tmp_path)) == of_another
        assert num_cached() == 0
        model.store.flush()
        with mock.patch.object(os, "unlink", side_effect=PermissionError):
            assert not llm.reset_prefix_cache()


def test_another_salt_or_format_finds_nothing(run):
    run()
    assert run(salt="other")[1] == run(quantization="int8")[1] == 0


@pytest.mark.parametrize(
    ("case", "expected"),
    [("mistral", [0, 64, 64]), ("gemma3", [0, 64, 64]), ("qwen3.5", [0, 0, 64])],
)
def test_new_engines_share_a_system_prompt(run, case, expected):
    """A recurrent state is kept where two prompts are seen to part."""
    prompts = [PROMPT[:70] + [question] * 40 for question in (3, 4, 5)]
    results = [run(case, prompt) for prompt in prompts]
    assert [num_cached for _, num_cached in results] == expected
    assert results[-1][0] == run(case, prompts[-1], kv_cache_dir=None)[0]


def test_a_miss_looks_for_each_file_once(run):
    run("qwen3.5")
    with mock.patch.object(DiskStore, "has", autospec=True, side_effect=DiskStore.has) as has:
        assert run("qwen3.5", PROMPT[:90] + [3] * 20)[1] == 0
    keys = [call.args[1] for call in has.call_args_list]
    assert len(keys) == len(set(keys)) > 5


def test_another_context_finds_the_blocks_unless_it_changes_their_rotation(run):
    expected, _ = run(max_model_len=128)
    assert run(max_model_len=126) == (expected, 96)
    hits = [run("llama-dynamic", PROMPT[:40], max_model_len=size)[1] for size in (80, 80, 96)]
    assert hits == [0, 32, 0]


def test_a_folder_that_was_deleted_is_made_again(folders, tmp_path):
    args = EngineArgs(str(folders["llama2"]), kv_cache_dir=tmp_path, skip_tokenizer_init=True)
    with contextlib.closing(load_model(args)) as model:
        llm = LLM.from_engine_args(args, model)
        for prompt in PROMPT, PROMPT[::-1]:
            shutil.rmtree(tmp_path / FOLDER)
            llm.generate({"prompt_token_ids": prompt}, greedy(detokenize=False), use_tqdm=False)
            model.store.flush()
            assert len(files(tmp_path)) == 6


def test_a_limit_that_holds_no_block_is_refused(run):
    with refused("kv_cache_dir_bytes", "one block"):
        run(kv_cache_dir_bytes=8)


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap", "version"])
def test_a_damaged_file_is_computed_again_and_replaced(run, tmp_path, damage):
    expected, _ = run()
    first, _, third, *_ = files(tmp_path)
    data = third.read_bytes()
    third.unlink()
    if damage != "delete":
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        versioned = data[:4] + b"\x01" + data[5:]
        forms = {
            "flip": flipped,
            "cut": data[:100],
            "swap": first.read_bytes(),
            "version": versioned,
        }
        third.write_bytes(forms[damage])
    assert [run(), run()] == [(expected, 32), (expected, 96)]


def test_the_limit_evicts_old_prompts_and_what_a_kill_left_and_nothing_else(run, tmp_path):
    run()
    size = files(tmp_path)[0].stat().st_size
    left, foreign = tmp_path / FOLDER / "part-abc", tmp_path / FOLDER / "notes.txt"
    for path in left, foreign:
        path.write_bytes(b"x")
        os.utime(path, (0, 0))
    run(salt="newer", kv_cache_dir_bytes=9 * size)
    assert sum(path.stat().st_size for path in files(tmp_path)) <= 9 * size + 1
    assert foreign.exists() and not left.exists()
    assert run(salt="newer")[1] == 96 and 0 < run()[1] < 96


def test_a_full_disk_costs_a_warning(run, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected, _ = run(kv_cache_dir=None)
    monkeypatch.setattr(os, "replace", full)
    assert run() == (expected, 0) and files(tmp_path) == []
    assert caplog.text.count("No space left") == 1


def test_a_block_that_was_reused_meanwhile_is_not_intact():
    pool = BlockPool(1, Counters())
    pool.publish(block := pool.allocate(), b"key")
    is_intact = pool.watch(block)
    pool.release([block])
    assert is_intact()
    pool.allocate()
    assert not is_intact()
    pool.publish(block, b"key")  # Its prompt is scheduled again, and is yet to be computed.
    assert not is_intact()
