import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tokenmill.bench.report import charts
from tokenmill.bench.report.page import render_page
from tokenmill.bench.report.runs import Span, Spread, read_runs
from tokenmill.bench.report.scales import Scale

# Written by the first release. Never regenerate these: add a folder for a new version.
VERSION_1 = Path(__file__).parent / "results" / "version-1"

VLLM_SUMMARY = {
    "date": "20260102-030405",
    "backend": "openai",
    "label": None,
    "model_id": "org/model",
    "num_prompts": 3,
    "request_rate": "inf",
    "burstiness": math.inf,
    "max_concurrency": None,
    "completed": 2,
    "request_throughput": 1.0,
    "output_throughput": 4.0,
    "median_ttft_ms": 200.0,
    "p90_ttft_ms": 280.0,
    "p95_ttft_ms": 290.0,
    "warnings": "a user's metadata",
}
VLLM_DETAILED = VLLM_SUMMARY | {
    "failed": 1,
    "start_times": [9000.0, 9000.5, 9001.0],
    "ttfts": [0.1, 0.0, 0.3],
    "itls": [[0.1, 0.3], [], [0.2]],
    "latencies": [0.5, 0.0, 0.5],
    "output_lens": [5, 0, 3],
    "errors": ["", "Traceback (most recent call last):\n  ...\nOSError: reset\n", ""],
}


@pytest.fixture
def saved(tmp_path):
    def save(*results):
        path = tmp_path / "result.json"
        path.write_text("\n".join(map(json.dumps, results)))
        return path

    return save


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def count(self, css_class):
        return sum(css_class in attrs.get("class", "").split() for _, attrs in self.elements)


def test_version_1_files_still_open_with_the_figures_they_were_saved_with():
    text = (VERSION_1 / "serve.json").read_text()
    (summary, detailed), results = read_runs(VERSION_1 / "serve.json"), text.split("\n")
    for run, result in zip((summary, detailed), map(json.loads, results), strict=True):
        assert result["format_version"] == 1
        assert (run.completed, run.failed) == (result["completed"], result["failed"])
        assert run.output_throughput == result["output_throughput"]
        assert run.failure_causes == result["failure_causes"]
        for metric in ("ttft", "tpot", "itl"):
            assert run.spreads[metric].median == pytest.approx(result[f"median_{metric}_ms"])
            assert run.spreads[metric].tail == pytest.approx(result[f"p99_{metric}_ms"])
    assert (summary.load, detailed.load) == ("all at once", "4 req/s, 2 at a time")
    assert (len(summary.spans), len(detailed.spans), detailed.metadata) == (0, 6, {"dtype": "auto"})

    (throughput,), (latency,) = (
        read_runs(VERSION_1 / f"{n}.json") for n in ("throughput", "latency")
    )
    assert throughput.completed == 4
    assert throughput.total_throughput == pytest.approx(3 * throughput.output_throughput)
    assert len(latency.samples_ms["e2el"]) == 3

    page = Page(render_page([summary, detailed, throughput, latency], "Version 1"))
    assert page.count("request") + page.count("failure") == 6
    assert page.count("curve") == 1 + 4 + 0 + 1


def test_vllms_appended_results_open(saved):
    summary, detailed = read_runs(saved(VLLM_SUMMARY, VLLM_DETAILED))
    assert (summary.name, summary.date, summary.failed) == ("model", "2026-01-02 03:04", 1)
    assert summary.spreads == {"ttft": Spread(200, 290, tail_percentile=95)}
    assert detailed.samples_ms["tpot"] == pytest.approx([100, 100])
    assert detailed.samples_ms["e2el"] == pytest.approx([500, 500])
    assert detailed.spans[:2] == [Span(0, 0.1, 0.5, None), Span(0.5, 0, 0, "OSError: reset")]
    assert detailed.failure_causes == {"OSError: reset": 1}
    assert "p95 290 ms" in Page(render_page([summary], "")).text


def test_vllms_older_and_offline_results_open(saved):
    older = {k: v for k, v in VLLM_DETAILED.items() if k not in ("start_times", "latencies")}
    throughput = {"num_requests": 8, "requests_per_second": 2.0, "tokens_per_second": 90.0}
    latency = {"avg_latency": 2.0, "latencies": [1.0, 3.0], "percentiles": {"50": 2.0}}
    runs = read_runs(saved(older, throughput, latency))
    assert (runs[0].spans, runs[0].samples_ms["ttft"]) == ([], [100, 300])
    assert (runs[1].name, runs[1].total_throughput) == ("result.json", 90)
    assert runs[2].spreads["e2el"].median == 2000
    assert Page(render_page(runs, "")).count("timeline") == 0


def test_a_run_without_a_success_is_not_drawn_as_the_fastest(saved):
    zeros = {"completed": 0, "output_throughput": 0, "median_ttft_ms": 0.0, "latencies": [0, 0, 0]}
    page = Page(render_page(read_runs(saved(VLLM_SUMMARY | zeros)), ""))
    assert "3 failed" in page.text
    assert page.count("mark") == 0


def test_users_text_stays_text_and_the_page_needs_nothing_else(saved):
    def page_with(text):
        ours = {"format_version": 1, "warnings": [text], "metadata": {text: text}}
        theirs = {"label": text, "model_id": text, "date": text, "errors": ["", text, ""]}
        remarks = {"failure_causes": {text: 1}}
        return render_page(read_runs(saved(VLLM_DETAILED | ours | theirs | remarks)), text)

    text = "\"'></title></svg><script>x()</script><img src=x> {{ 7 * 7 }} &amp;"
    plain, page = Page(page_with("plain")), Page(html := page_with(text))
    shape = [[(tag, list(attrs)) for tag, attrs in each.elements] for each in (plain, page)]
    assert shape[0] == shape[1]
    assert page.text == plain.text.replace("plain", text)
    assert not re.search(r"<script|<link|url\(|@import|https?:", html)


def test_runs_with_one_label_form_a_sweep_in_order_of_load(saved):
    loads = [("a", 16), ("b", 1), ("a", None), ("a", 2)]
    results = [VLLM_SUMMARY | {"label": label, "max_concurrency": n} for label, n in loads]
    first, second = charts.number_runs(read_runs(saved(*results)))
    assert [entry.run.load for entry in first] == ["2 at a time", "16 at a time", "all at once"]
    assert len({entry.colour for entry in first + second}) == 4


def test_a_run_that_the_cache_sped_up_says_so(saved):
    ours = VLLM_SUMMARY | {"format_version": 1, "warnings": []}
    cold, warm = read_runs(saved(*(ours | {"prefix_cache_hit_rate": rate} for rate in (0, 75))))
    assert cold.warnings == [] and "served 75% of the prompt tokens" in warm.warnings[0]
    text = Page(render_page([cold, warm], "")).text
    assert "\n0%\n" in text and "\n75%\n" in text and text.count("see warning") == 1


def test_runs_that_look_alike_are_told_apart(bench, tmp_path):
    paths = [tmp_path / folder / "r.json" for folder in ("short", "long")]
    for path, tokens in zip(paths, (64, 2048), strict=True):
        path.parent.mkdir()
        totals = {"total_input_tokens": tokens, "total_output_tokens": 16}
        path.write_text(json.dumps(VLLM_SUMMARY | totals))
    assert bench("report", *paths).status == 0
    text = Page(Path("report.html").read_text()).text
    assert "32 in, 8 out · short/r.json" in text and "1,024 in, 8 out · long/r.json" in text
    assert str(tmp_path) not in text


def test_twins_in_one_file_are_told_apart_by_their_lines(saved):
    runs = read_runs(saved(VLLM_SUMMARY, VLLM_SUMMARY, VLLM_SUMMARY | {"label": "other"}))
    assert [run.details for run in runs] == [
        "all at once · result.json, line 1",
        "all at once · result.json, line 2",
        "all at once",
    ]


def test_a_long_run_makes_a_small_page(saved):
    count = 20_000
    lists = {"ttfts": [0.1], "itls": [[0.1]], "output_lens": [2], "errors": [""]}
    long = {name: one * count for name, one in lists.items()} | {"start_times": list(range(count))}
    html = render_page(read_runs(saved(VLLM_DETAILED | long)), "")
    assert "200 of 20000 requests" in html
    assert len(html) < 150_000


@pytest.mark.parametrize(
    ("values", "ticks", "middle"),
    [([3, 7.5], [0, 2, 4, 6, 8], 4), ([1.5, 80], [1, 3, 10, 30, 100], 10)],
)
def test_an_axis_covers_its_values_with_round_ticks(values, ticks, middle):
    scale = Scale.fitting(values, start=200, end=0)
    assert scale.ticks == ticks
    assert [scale(value) for value in (ticks[0], middle, ticks[-1])] == [200, 100, 0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"prompt": "hi"}, "not a result of bench"),
        (VLLM_SUMMARY | {"format_version": 2}, "format version 2 needs a newer tokenmill"),
        (VLLM_SUMMARY | {"output_throughput": math.nan}, "Expected `float` >= 0.0"),
        (VLLM_SUMMARY | {"median_ttft_ms": "fast"}, "median_ttft_ms: Expected `float | null`"),
        (VLLM_DETAILED | {"itls": [[]]}, "itls has 1 entries, but ttfts has 3"),
    ],
)
def test_a_bad_result_is_named_by_its_line(bench, saved, result, message):
    outcome = bench("report", saved(VLLM_SUMMARY, result))
    assert outcome.status == 1
    assert f"result.json, line 2: {message}" in outcome.err
    assert not Path("report.html").exists()


def test_the_page_never_replaces_a_result(bench, saved):
    path = saved(VLLM_SUMMARY)
    assert bench("report", "-o", path, path).status == 1
    assert len(read_runs(path)) == 1
