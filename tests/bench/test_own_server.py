"""The benchmarks against `tokenmill serve`: each is a check on the other."""

import json
import re
from pathlib import Path

import pytest

from tests.support.live_server import server_process


@pytest.fixture(scope="module")
def url(tiny_folder):
    with server_process(tiny_folder, "--threads", 1, "--max-model-len", 1024) as server:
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
