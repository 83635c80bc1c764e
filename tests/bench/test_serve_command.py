"""`tokenmill bench serve` as a user runs it."""

import json
import re
import resource
import signal
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import trustme
from aiohttp import web

from tests.bench.mock_server import DONE, HANG, ScriptedServer, closed_port, full_answer, token

SMALL = ("--input-len", 8, "--output-len", 3, "--num-prompts", 4, "--disable-tqdm")
VLLM_KEYS = """date backend endpoint_type label model_id tokenizer_id num_prompts request_rate
    burstiness max_concurrency duration completed failed total_input_tokens total_output_tokens
    request_throughput request_goodput output_throughput total_token_throughput
    max_output_tokens_per_s max_concurrent_requests mean_ttft_ms median_tpot_ms std_itl_ms
    p99_itl_ms latencies queue_times"""
DETAILED_KEYS = "input_lens output_lens ttfts itls start_times generated_texts errors"


@pytest.fixture
def server(smol_tokenizer_folder):
    with ScriptedServer(model_root=smol_tokenizer_folder).in_background() as running:
        yield running


@pytest.fixture
def serve(bench, server):
    return lambda *flags: bench("serve", "--base-url", server.url, *SMALL, *flags)


def launch(server, *flags):
    def like_a_cramped_terminal():
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))

    command = [sys.executable, "-m", "tokenmill", "bench", "serve", "--base-url", server.url]
    return subprocess.Popen(
        [*command, *map(str, flags)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=like_a_cramped_terminal,
    )


def printed(label, output):
    return re.search(rf"^{re.escape(label)}: +(\S+)$", output, re.MULTILINE)[1]


def test_the_console_and_the_file_have_vllms_names(serve):
    outcome = serve("--save-result", "--max-concurrency", 2, "--metadata", "cpu=zen", "failed=9")
    assert outcome.status == 0
    (path,) = Path().iterdir()
    assert re.fullmatch(r"openai-infqps-concurrency2-\w+-\d{8}-\d{6}\.json", path.name)
    result = json.loads(path.read_text())
    assert set(VLLM_KEYS.split()) <= result.keys()
    assert not set(DETAILED_KEYS.split()) & result.keys()
    assert (result["format_version"], result["request_rate"], result["cpu"]) == (1, "inf", "zen")
    assert (result["failed"], result["metadata"]["failed"]) == (0, "9")
    assert "= Serving Benchmark Result =" in outcome.out
    assert printed("Successful requests", outcome.out) == "4"
    assert printed("Total generated tokens", outcome.out) == "12"
    for label, key in [
        ("Output token throughput (tok/s)", "output_throughput"),
        ("Mean TTFT (ms)", "mean_ttft_ms"),
        ("P99 ITL (ms)", "p99_itl_ms"),
        ("Client CPU time (s)", "client_cpu_time"),
    ]:
        assert printed(label, outcome.out) == f"{result[key]:.2f}"


def test_results_can_be_appended_and_the_report_opens_them(serve, bench):
    saving = ("--append-result", "--result-dir", "new/folder", "--result-filename", "all.json")
    serve(*saving, "--request-rate", 500, "--burstiness", "inf", "--goodput", "ttft:60000")
    serve(
        *saving,
        "--save-detailed",
        "--percentile-metrics",
        "e2el",
        "--metric-percentiles",
        "50,99.9",
    )
    first, second = map(json.loads, Path("new/folder/all.json").read_text().split("\n"))
    assert first["request_goodput"] == first["request_throughput"]
    assert {*DETAILED_KEYS.split(), "p50_e2el_ms", "p99.9_e2el_ms"} <= second.keys()
    assert bench("report", "new/folder/all.json").out == "Wrote report.html, with 2 runs\n"


def test_a_label_stays_inside_the_file_name(serve):
    ramp = ("--ramp-up-strategy", "linear", "--ramp-up-start-rps", 200, "--ramp-up-end-rps", 400)
    serve("--save-result", "--label", "../up", *ramp)
    (path,) = Path().iterdir()
    assert path.name.startswith(".._up-ramp-up-linear-200qps-400qps-")


def test_a_request_has_only_the_fields_that_were_asked_for(serve, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    serve("--top-k", 0, "--top-p", 0.5, "--extra-body", '{"top_p": 1}', "--header", "x-team=a=b")
    body, headers = server.bodies[0], server.headers[0]
    assert isinstance(body.pop("prompt"), str)
    assert body == {
        "model": "mock",
        "max_tokens": 3,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "top_k": 0,
        "top_p": 1,
    }
    assert (headers["Authorization"], headers["X-Team"]) == ("Bearer key", "a=b")


def test_a_chat_server_gets_custom_prompts_without_a_template(serve, server):
    Path("rows.jsonl").write_text('{"prompt": "hi"}')
    flags = ("--dataset-name", "custom", "--dataset-path", "rows.jsonl", "--no-oversample")
    serve(*flags, "--backend", "openai-chat", "--logprobs", 2, "--base-url", f"{server.url}/v1/")
    (body,) = server.bodies
    assert body["messages"] == [{"role": "user", "content": "hi"}]
    assert (body["max_completion_tokens"], body["logprobs"], body["top_logprobs"]) == (3, True, 2)
    assert "ignore_eos" not in body


def test_without_usage_the_tokenizer_counts_and_not_the_chunks(serve, server):
    server.script = lambda body: [token(" one two three four"), token(" five", "stop"), DONE]
    output = serve().out
    assert printed("Total input tokens", output) == "32"
    assert printed("Total generated tokens", output) == "20"


def test_filtered_rows_and_warm_ups_leave_every_id_distinct(serve, server):
    rows = [{"conversations": [{"value": " the" * n}, {"value": "an answer"}]} for n in (1, 9, 2)]
    Path("rows.json").write_text(json.dumps(rows))
    outcome = serve("--dataset-path", "rows.json", "--num-prompts", 100, "--num-warmups", 3)
    assert printed("Successful requests", outcome.out) == "100"
    assert len(set(server.request_ids)) == len(server.request_ids) == 103
    assert {body["prompt"] for body in server.bodies} == {" the" * 9}
    assert ["cache_salt" in body for body in server.bodies] == [True] * 3 + [False] * 100


def test_two_clients_with_one_short_file_share_no_id(server, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}\n')
    flags = (
        "--dataset-name",
        "custom",
        "--dataset-path",
        path,
        "--num-prompts",
        40,
        "--output-len",
        2,
    )
    clients = [launch(server, *flags), launch(server, *flags)]
    errors = [client.communicate(timeout=120)[1] for client in clients]
    assert [client.returncode for client in clients] == [0, 0], errors
    assert "40/40" in errors[0]
    assert len(set(server.request_ids)) == len(server.request_ids) == 80


def test_ctrl_c_reports_and_saves_what_finished(server, tmp_path):
    stuck = threading.Event()

    def script(body):
        if len(server.bodies) <= 2:
            return full_answer(body)
        stuck.set()
        return [token("a"), HANG]

    server.script = script
    saving = ("--save-result", "--result-filename", tmp_path / "cut.json")
    with launch(server, *SMALL, "--max-concurrency", 1, *saving) as client:
        stuck.wait(120)
        client.send_signal(signal.SIGINT)
        output, errors = client.communicate(timeout=120)
    assert client.returncode == 130
    assert printed("Successful requests", output) == "2"
    assert "interrupted" in errors and "Traceback" not in errors
    result = json.loads((tmp_path / "cut.json").read_text())
    assert (result["completed"], result["failed"], result["unfinished"]) == (2, 0, 2)


def test_a_run_without_a_success_shows_the_cause_and_no_latency(serve, server):
    server.script = lambda body: web.Response(status=400, text="too long\x1b[2J")
    outcome = serve()
    assert outcome.status == 1
    assert r"4 x HTTP 400: too long\x1b[2J" in outcome.out
    assert printed("Median TTFT (ms)", outcome.out) == "n/a"
    assert "every warm-up request failed: HTTP 400" in serve("--num-warmups", 1).err


def test_an_unreachable_server_is_one_line(bench):
    with closed_port() as url:
        outcome = bench("serve", "--base-url", url, "--model", "any")
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err == f"tokenmill: error: cannot reach {url}: Connection refused\n"


def test_tls_is_verified_unless_asked_and_its_connections_are_reused(bench, smol_tokenizer_folder):
    server = ScriptedServer(model_root=smol_tokenizer_folder)
    server.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(server.tls)
    with server.in_background():
        command = ("serve", "--base-url", server.url, *SMALL, "--max-concurrency", 1)
        assert "TLS failed" in bench(*command).err
        assert bench(*command, "--insecure").status == 0
    assert len(server.connections) < len(server.bodies)


def test_a_run_may_hold_more_sockets_than_the_soft_limit_on_files(server):
    def script(body):
        while len(server.bodies) < 100:
            yield 0.02
        yield from full_answer(body)

    server.script = script
    with launch(server, *SMALL, "--num-prompts", 100, "--request-timeout-sec", 60) as client:
        assert printed("Successful requests", client.communicate()[0]) == "100"


def test_the_ready_check_waits_for_a_server_that_is_loading(bench, smol_tokenizer_folder):
    class Loading(ScriptedServer):
        statuses = iter([401, 503, 503])

        async def models(self, request):
            status = next(self.statuses, None)
            return web.Response(status=status) if status else await super().models(request)

    with Loading(model_root=smol_tokenizer_folder).in_background() as server:
        command = ("serve", "--base-url", server.url, *SMALL)
        assert "set OPENAI_API_KEY" in bench(*command).err
        assert "answered HTTP 503 and listed no model" in bench(*command).err
        assert bench(*command, "--ready-check-timeout-sec", 60).status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-prompts 0", "--num-prompts: expected a whole number from 1"),
        ("--request-rate nan", "--request-rate: expected a number above 0"),
        ("--random-range-ratio 1", "expected a number from 0 to below 1"),
        ("--metric-percentiles 50,101", "percentiles from 0 to 100"),
        ("--percentile-metrics ttfb", "expected any of ttft,tpot,itl,e2el"),
        ("--goodput itl:5", "expected ttft:MS, tpot:MS or e2el:MS"),
        ("--header x-request-id=same", "each request gets its own X-Request-Id"),
        ("--header a:b=c", "not a header name"),
        ("--request-id-prefix a\nb", "control characters"),
        ("--metadata alone", "expected KEY=VALUE"),
        ("--base-url no-scheme", "is not a URL"),
        ("--endpoint /v1/chat/completions", "--backend openai cannot use"),
        ("--ramp-up-strategy linear", "a ramp needs"),
        ("--dataset-name custom", "needs --dataset-path"),
        ("--dataset-name random --dataset-path x", "reads no file"),
        ("--dataset-path missing.json", "Cannot read missing.json"),
        ("--model Q8_0.gguf", "name one with --tokenizer"),
        ("--tokenizer ./nowhere", "name one with --tokenizer"),
        ("--save-result --result-filename .", "it is a folder"),
    ],
)
def test_a_bad_flag_is_one_line_and_sends_nothing(serve, server, flags, message):
    outcome = serve(*flags.split(" "))
    assert outcome.status != 0
    assert message in outcome.err
    assert (outcome.err.count("\n"), server.bodies) == (1, [])


@pytest.mark.parametrize("value", ["NaN", "+Inf"])
def test_a_counter_that_is_no_number_does_not_cost_the_result(bench, smol_tokenizer_folder, value):
    class Miscounting(ScriptedServer):
        async def metrics(self, request):
            return web.Response(text=f"up 1\nvllm:prefix_cache_queries_total {value}\n")

    with Miscounting(model_root=smol_tokenizer_folder).in_background() as server:
        outcome = bench("serve", "--base-url", server.url, *SMALL)
    assert outcome.status == 0
    assert re.search(r"Successful requests: +4", outcome.out) and "hit rate" not in outcome.out
