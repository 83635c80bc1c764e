"""The benchmarks against `tokenmill serve`: each is a check on the other."""

import json
import re
from pathlib import Path

import pytest

from tests.support.live_server import server_process


@pytest.fixture(scope="module")
def url(tiny_folder, small_models):
    models = (tiny_folder, small_models["embedder"], small_models["reranker"])
    with server_process(*models, "--threads", 1, "--max-model-len", 1024) as server:
        yield f"http://127.0.0.1:{server.port}"


def test_the_server_keeps_its_promises_and_shows_it(bench, url):
    outcome = bench("lifecycle", "--base-url", url)
    assert outcome.status == 0, outcome.out
    assert len(re.findall(r"^Nothing behind .* held ", outcome.out, re.MULTILINE)) == 6, outcome.out


def test_the_server_reads_the_lengths_asked_and_a_repeat_shows_as_cached(bench, url):
    workload = ("--num-prompts", 3, "--input-len", 40, "--output-len", 5, "--num-warmups", 1)
    for _ in range(2):
        bench("serve", "--base-url", url, *workload, "--append-result", "--result-filename", "r")
    cold, warm = map(json.loads, Path("r").read_text().split("\n"))
    assert (cold["total_input_tokens"], cold["total_output_tokens"]) == (120, 15)
    assert (cold["prefix_cache_hit_rate"], warm["prefix_cache_hit_rate"]) == (0, 100 * 32 / 40)


@pytest.mark.parametrize(
    ("backend", "kind"), [("openai-embeddings", "embedder"), ("vllm-rerank", "reranker")]
)
def test_a_pooling_backend_finds_its_model_and_counts_texts(bench, url, backend, kind):
    workload = ("--num-prompts", 7, "--input-len", 12, "--random-batch-size", 3)
    saving = ("--save-result", "--result-filename", "r")
    outcome = bench("serve", "--base-url", url, "--backend", backend, *workload, *saving)
    result = json.loads(Path("r").read_text())
    assert (result["completed"], result["failed"], Path(result["model_id"]).name) == (3, 0, kind)
    assert result["text_throughput"] == pytest.approx(7 / result["duration"])
    assert result["total_input_tokens"] >= 7 * 12 and result["median_e2el_ms"] > 0
    assert "Text throughput" in outcome.out and "generated" not in outcome.out
    assert bench("report", "r", "-o", "page.html").status == 0
