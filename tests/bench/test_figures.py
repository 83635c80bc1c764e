"""The definitions, on recordings whose times are given and whose figures were worked out apart."""

from dataclasses import replace

import pytest

from tokenmill.bench.figures import FigureOptions, compute_figures, server_figures
from tokenmill.bench.load import Recording, TimedRequest
from tokenmill.bench.reply import ReceivedReply
from tokenmill.bench.server_metrics import Scrape
from tokenmill.bench.wire import ReceivedUsage
from tokenmill.bench.workload.samples import BenchRequest, Sample

ALL = FigureOptions(("ttft", "tpot", "itl", "e2el"), percentiles=(25, 99.9), detailed=True)


def exchange(sent_at, output_times, usage=(None, None), text="", error=None):
    reply = ReceivedReply(sent_at)
    reply.output_times, reply.usage, reply.error = output_times, ReceivedUsage(*usage), error
    reply.answers[0].text = text
    return TimedRequest(
        BenchRequest(f"at-{sent_at}", Sample("", prompt_len=50, output_len=5)), 0.25, reply
    )


def figures_of(exchanges, options=ALL, **changes):
    recording = Recording(exchanges, 0, 100.0, duration=4.0, client_cpu_time=0.1, client_lags=[])
    return compute_figures(replace(recording, **changes), options, lambda text: len(text.split()))


RUN = [
    exchange(100.0, [100.1, 100.2, 100.5], usage=(10, 5)),  # Five tokens in three chunks.
    exchange(100.4, [100.7, 101.3], text="one two three"),  # No usage.
    exchange(100.5, [100.51, 100.52], usage=(70, 2), text="x y", error="cut"),
    exchange(102.0, [102.8], usage=(20, 1)),
]


def test_every_figure_follows_its_definition():
    expected = {
        "completed": 3,
        "failed": 1,
        "total_input_tokens": 10 + 50 + 20,
        "total_output_tokens": 5 + 3 + 1,
        "request_throughput": 3 / 4,
        "output_throughput": 9 / 4,
        "total_token_throughput": 89 / 4,
        "max_output_tokens_per_s": 5 + 1.5,
        "max_concurrent_requests": 2,
        "mean_ttft_ms": 400,  # Of 100, 300 and 800.
        "median_ttft_ms": 300,
        "std_ttft_ms": ((300**2 + 100**2 + 400**2) / 3) ** 0.5,
        "p25_ttft_ms": 200,
        "p99.9_ttft_ms": 799,
        "mean_tpot_ms": 200,  # Of 400 / 4 and 600 / 2.
        "p25_tpot_ms": 150,
        "mean_itl_ms": 1000 / 3,  # Of 100, 300 and 600.
        "median_e2el_ms": 800,  # Of 500, 900 and 800.
    }
    figures = figures_of(RUN)
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert (figures["request_goodput"], figures["warnings"]) == (None, [])


def test_a_failed_request_keeps_its_place_in_the_lists_and_has_no_latency():
    figures = figures_of(RUN)
    assert figures["errors"] == ["", "", "cut", ""]
    assert figures["failure_causes"] == {"cut": 1}
    assert figures["output_lens"] == [5, 3, 0, 1]
    assert figures["latencies"] == pytest.approx([0.5, 0.9, 0, 0.8])
    assert figures["start_times"] == pytest.approx([0, 0.4, 0.5, 2])


@pytest.mark.parametrize(
    ("limits", "num_good"),
    [({"ttft": 350}, 2), ({"tpot": 150}, 2), ({"ttft": 350, "tpot": 150}, 1), ({"e2el": 1}, 0)],
)
def test_goodput_counts_requests_that_meet_every_limit(limits, num_good):
    options = FigureOptions(goodput_limits_ms=limits)
    assert figures_of(RUN, options)["request_goodput"] == num_good / 4


@pytest.mark.parametrize("duration", [0.5, 1.2])
def test_the_peak_rate_of_a_short_run_is_not_below_its_mean(duration):
    run = [exchange(100.0, [100.1, 100 + duration], usage=(10, 24))]
    figures = figures_of(run, duration=duration)
    assert figures["max_output_tokens_per_s"] == figures["output_throughput"] == 24 / duration


def test_a_statistic_of_nothing_is_not_zero():
    assert figures_of(RUN[2:3])["median_ttft_ms"] is None
    assert figures_of(RUN[3:])["mean_tpot_ms"] is None


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"client_cpu_time": 3.6}, "The client is the bottleneck: it used 90% of a core"),
        ({"client_lags": [0.001, 0.2, 0.2]}, "The client is the bottleneck: it often woke 200 ms"),
        ({"num_unfinished": 7}, "The run was interrupted. Its 7 unfinished"),
        ({"options": FigureOptions(fixed_lengths=True)}, "2 replies were shorter than asked"),
    ],
)
def test_a_reason_for_doubt_is_a_warning(changes, warning):
    (given,) = figures_of(RUN, **changes)["warnings"]
    assert given.startswith(warning)


def test_one_late_wake_up_is_no_bottleneck():
    assert figures_of(RUN, client_lags=[0.001] * 50 + [0.4])["warnings"] == []


def test_the_servers_counters_are_taken_over_the_run_alone():
    names = [
        f"vllm:spec_decode_num_{n}_total" for n in ("drafts", "draft_tokens", "accepted_tokens")
    ]
    names += ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"]
    before = Scrape(dict(zip(names, [5, 20, 20, 100, 100], strict=True)))
    after = Scrape(dict(zip(names, [15, 60, 30, 300, 120], strict=True)))
    figures = server_figures(before, after)
    assert figures["spec_decode_acceptance_rate"] == 25
    assert figures["spec_decode_acceptance_length"] == 2
    assert figures["prefix_cache_hit_rate"] == 10
    assert server_figures(before, before) == server_figures(before, Scrape()) == {}
