"""`bench throughput` and `bench latency`, on the real engine."""

import json
from pathlib import Path

import pytest

from tokenmill import LLM


@pytest.fixture
def engine_flags(tiny_folder):
    return (
        "--model",
        tiny_folder,
        "--max-model-len",
        128,
        "--threads",
        1,
        "--output-json",
        "out.json",
    )


@pytest.fixture
def generated(monkeypatch):
    """The outputs of each call to `LLM.generate`. The fifth call meets a Ctrl-C."""
    calls, generate = [], LLM.generate

    def spy(*args, **kwargs):
        if len(calls) == 4:
            raise KeyboardInterrupt
        calls.append(generate(*args, **kwargs))
        return calls[-1]

    monkeypatch.setattr(LLM, "generate", spy)
    return calls


def saved():
    return json.loads(Path("out.json").read_text())


def test_throughput_counts_each_prompt_once_and_every_choice(bench, engine_flags):
    workload = ("--num-prompts", 5, "--input-len", 20, "--output-len", 6, "--n", 2)
    outcome = bench("throughput", *engine_flags, *workload)
    result = saved()
    assert outcome.status == 0
    assert (result["num_requests"], result["total_num_tokens"]) == (5, 100 + 60)
    assert result["tokens_per_second"] == pytest.approx(160 / result["elapsed_time"])
    assert f"{60 / result['elapsed_time']:.2f} output tokens/s" in outcome.out
    assert bench("report", "out.json").status == 0


def test_latency_leaves_out_the_warm_up_and_the_prefix_cache(bench, engine_flags, generated):
    iterations = ("--num-iters-warmup", 1, "--num-iters", 3)
    outcome = bench("latency", *engine_flags, *iterations, "--batch-size", 2, "--output-len", 4)
    result = saved()
    assert outcome.status == 0
    assert (len(generated), len(result["latencies"])) == (4, 3)
    assert result["percentiles"]["50"] == sorted(result["latencies"])[1]
    assert f"Avg latency: {sum(result['latencies']) / 3:.6f} seconds" in outcome.out
    last = [(len(output.prompt_token_ids), output.num_cached_tokens) for output in generated[-1]]
    assert last == [(32, 0)] * 2
    assert bench("report", "out.json").status == 0


def test_ctrl_c_keeps_the_iterations_that_finished(bench, engine_flags, generated):
    outcome = bench("latency", *engine_flags, "--num-iters-warmup", 2, "--output-len", 1)
    assert outcome.status == 130
    assert (len(saved()["latencies"]), saved()["unfinished"]) == (2, 28)


def test_a_workload_that_would_be_cut_short_is_refused(bench, engine_flags):
    outcome = bench("throughput", *engine_flags, "--num-prompts", 1, "--input-len", 100)
    assert outcome.status == 1
    assert "need 228 tokens, but the context has 128" in outcome.err
