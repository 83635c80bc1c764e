"""The models of one process share its threads and its memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tqdm import tqdm

from tests.kernels.programs import WeightFile, load, random_program
from tests.models.reference import read_matrix
from tokenmill.loading.budget import memory_budget
from tokenmill.runner import build
from tokenmill.runner.runtime import plan_weights


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return random_program(tmp_path_factory.mktemp("runtime"), 0)


def test_models_share_one_thread_pool_which_ends_with_the_last(tmp_path):
    script = """
import os, pathlib, sys, time
from tests.kernels.programs import load, random_program
program = random_program(pathlib.Path(sys.argv[1]), 0)
before = len(os.listdir("/proc/self/task"))
def added(): return len(os.listdir("/proc/self/task")) - before
runners = [load(program, threads=4) for _ in range(3)]
assert added() == 3, added()
for runner in runners:
    runner.logits([1, 2])
    runner.close()
while added():  # A joined thread may stay listed for a moment.
    time.sleep(0.01)
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, check=True, timeout=120)


def test_models_that_take_turns_keep_their_bits(program):
    runners = [load(program, threads=threads) for threads in (1, 2, 3)]
    tokens = list(range(17)) * 3
    expected = runners[0].logits(tokens)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda each: [each.logits(tokens) for _ in range(10)], runners):
            np.testing.assert_array_equal(results, [expected] * 10)


def test_models_with_different_thread_counts_keep_their_threads(program):
    runners = [load(program, threads=threads) for threads in (2, 3)]
    seen = []
    for runner in runners * 3:
        runner.logits([1, 2])
        seen.append(set(os.listdir("/proc/self/task")))
    assert all(threads <= seen[0] for threads in seen)


def test_a_cache_counts_against_the_budget_until_it_is_touched_or_closed(program):
    runner = load(program, num_blocks=100)
    runner.logits([1] * 3 * runner.block_size)
    promised = memory_budget().promised
    runner.close()
    assert promised - memory_budget().promised == 97 * runner.block_bytes * len(runner.cache_groups)


def test_progress_rises_to_the_size_of_the_weights(program, monkeypatch):
    bars = []
    monkeypatch.setattr(build, "_QUIET_LOAD_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(tqdm, "__enter__", lambda bar: bars.append(bar) or bar)
    weights = plan_weights(program, "auto", None)
    build.WeightStore(weights, threads=1, shows_progress=True)
    (bar,) = bars
    assert 0 < bar.initial < bar.n == bar.total == weights.num_bytes


def test_each_model_sees_the_steps_of_the_others(program, monkeypatch):
    monkeypatch.setattr("tokenmill.runner.runner._runners", set())
    first, second = load(program), load(program)
    second.neighbors.step_asked()
    assert (first.neighbors.steps_of_others(), second.neighbors.steps_of_others()) == ([0], [])


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_digest_tells_one_changed_weight_but_not_the_threads(tmp_path, program, quantization):
    file, logits = WeightFile(tmp_path, 0), program.ops[-1]

    def digest(values, threads=2):
        ops = (*program.ops[:-1], replace(logits, head=file.store(values)))
        return load(
            replace(program, ops=ops), quantization=quantization, threads=threads
        ).weight_digest

    values = read_matrix(logits.head)
    before = digest(values)
    assert digest(values, threads=3) == before
    values[len(values) // 3, 5] += 0.05
    assert digest(values) != before
