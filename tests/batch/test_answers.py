"""What a batch's lines are answered with."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.batch.lines import completion, status, texts
from tests.support.live_server import live_server
from tests.support.small_models import load_small
from tokenmill.api.async_llm import AsyncLLM
from tokenmill.batch.input import BatchInput
from tokenmill.batch.output import BatchOutput

HI = [{"role": "user", "content": "Hi"}]
BODIES = {  # With the part of each reply that holds no random id.
    "/v1/chat/completions": ({"messages": HI, "max_tokens": 5, "logprobs": True}, "choices"),
    "/v1/completions": ({"prompt": ["red", "green"], "n": 2, "max_tokens": 5}, "choices"),
    "/v1/responses": ({"input": "Hi", "max_output_tokens": 5}, "incomplete_details"),
    "/v1/responses/input_tokens": ({"input": "Hi"}, "input_tokens"),
    "/v1/messages": ({"messages": HI, "max_tokens": 5}, "content"),
    "/v1/messages/count_tokens": ({"messages": HI}, "input_tokens"),
}


def test_each_route_answers_as_it_does_over_http(batch, capsys):
    bodies = {url: body | {"model": "tiny", "seed": 5} for url, (body, _) in BODIES.items()}
    batch.write(*({"custom_id": url, "url": url, "body": body} for url, body in bodies.items()))
    assert batch.run() == 0
    assert "6/6" in capsys.readouterr().err
    with live_server(batch.model) as server:
        for result, (url, (_, key)) in zip(batch.results(), BODIES.items(), strict=True):
            assert (result["custom_id"], status(result), result["error"]) == (url, 200, None)
            assert result["response"]["body"][key] == server.post(url, bodies[url]).json()[key]


def test_no_response_is_stored(batch):
    bodies = ({}, {"previous_response_id": "resp_1"})
    ask = {"input": "Hi", "max_output_tokens": 1, "request_id": "1", "store": True}
    batch.write(*({"custom_id": "", "url": "/v1/responses", "body": ask | it} for it in bodies))
    batch.run()
    first, second = batch.results()
    assert first["response"]["body"]["store"] is False
    assert status(second) == 404 and "stores no responses" in second["error"]["message"]


def test_a_bad_line_fails_no_other(batch, caplog):
    good = completion("good", temperature=0)
    bad = [
        ("not json", None, None, "not a JSON object"),
        ({"url": "/v1/completions", "body": {}}, None, None, "custom_id"),
        (completion(["list"]), None, None, "custom_id"),
        (completion("get") | {"method": "GET"}, "get", None, "method"),
        (completion("text") | {"body": "Hi"}, "text", None, "body"),
        (completion("half") | {"method": "\ud83c"}, "half", None, "not a request"),
        (completion("image") | {"url": "/v1/images"}, "image", None, "/v1/images"),
        (completion("embed", input="a") | {"url": "/v1/embeddings"}, "embed", 400, "cannot embed"),
        (completion("stream", stream=True), "stream", 400, "stream"),
        (completion("nan", temperature=float("nan")), "nan", 400, "temperature"),
        (completion("cut \ud83c", "cut \ud83c"), "cut \ud83c", 400, "prompt"),
        (completion("long", "word " * 3000), "long", 400, "maximum context length"),
        (completion("schema", guided_regex="[a-"), "schema", 400, "[a-"),
        (completion("model", model="other"), "model", 404, "other"),
    ]
    batch.write(good, *(line for row, *_ in bad for line in (row, good)))
    assert batch.run() == 0
    results = batch.results()
    assert len(set(texts(results[::2]))) == 1 and len(results) == 2 * len(bad) + 1
    for index, (result, (_, custom_id, code, words)) in enumerate(
        zip(results[1::2], bad, strict=True)
    ):
        assert (result["custom_id"], status(result)) == (custom_id, code)
        assert words in result["error"]["message"] and result["error"]["line"] == 2 * index + 2
        assert code is None or result["response"]["body"]["error"]["code"] == code
    assert "15 answered, 14 failed" in caplog.text and "first failure: 'Line 2:" in caplog.text


def test_lines_that_share_a_custom_id_each_get_their_own_answer(batch, caplog):
    batch.write(*(completion("twin", prompt, echo=True) for prompt in ("Rivers:", "Metals:")))
    batch.run()
    assert [(name, text[:7]) for name, text in texts(batch.results())] == [
        ("twin", "Rivers:"),
        ("twin", "Metals:"),
    ]
    assert "repeat an earlier custom_id" in caplog.text


def test_the_finished_file_is_in_the_inputs_order_and_alone_in_its_folder(batch):
    batch.write(*(completion(index, max_tokens=40 - 4 * index) for index in range(10)))
    batch.output.touch(0o600)
    batch.run()
    assert [result["custom_id"] for result in batch.results()] == list(range(10))
    assert batch.output.stat().st_mode & 0o777 == 0o600
    assert sorted(batch.output.parent.iterdir()) == [batch.input, batch.output]


@pytest.mark.parametrize(
    ("flags", "characters", "expected"),
    [(["--max-num-seqs", "3"], 10**6, 6), (["--max-inflight", "4"], 10**6, 4), ([], 100, 2)],
)
def test_only_a_few_lines_are_in_memory_at_once(batch, monkeypatch, flags, characters, expected):
    monkeypatch.setattr("tokenmill.batch.run.MAX_OPEN_CHARACTERS", characters)
    held, most = set(), 0
    entries, append = BatchInput.__iter__, BatchOutput.append

    def counted(requests):
        nonlocal most
        for position, entry in enumerate(entries(requests)):
            held.add(position)
            most = max(most, len(held))
            yield entry

    def released(output, result, made_with):
        held.remove(result.position)
        append(output, result, made_with)

    monkeypatch.setattr(BatchInput, "__iter__", counted)
    monkeypatch.setattr(BatchOutput, "append", released)
    batch.write(*(completion(index, max_tokens=1) for index in range(50)))
    batch.run(*flags)
    assert (most, len(batch.results())) == (expected, 50)


def test_a_line_waits_for_room_in_the_queue_and_is_submitted_once(batch, monkeypatch):
    calls, submit = [], AsyncLLM.submit

    def counted(*args, **options):
        calls.append(1)
        return submit(*args, **options)

    monkeypatch.setattr(AsyncLLM, "submit", counted)
    batch.write(*(completion(index, ["red"] * (1 + index % 3)) for index in range(30)))
    batch.run("--max-num-seqs", "2", "--max-num-queued-reqs", "1")
    assert list(map(status, batch.results())) == [200] * 30 and len(calls) == 30


def test_an_array_with_a_broken_row_is_refused_whole(batch, capsys):
    text = json.dumps([completion(index, f"Row {index}") for index in range(100)])
    batch.input.write_text(text.replace('"Row 2"', '"Row "2"'))
    assert batch.run() == 1 and "would lose other rows" in capsys.readouterr().err
    assert not batch.engines and not batch.output.exists()


@pytest.mark.parametrize("stderr", ["closed", "a pipe with no reader"])
def test_results_need_no_stderr(batch, stderr):
    batch.write(completion("a"), completion("a"))
    command = [sys.executable, "-m", "tokenmill", *batch.words("--threads=1")]
    reader, writer = os.pipe()
    os.close(reader)
    close = (lambda: os.close(2)) if stderr == "closed" else None
    done = subprocess.run(command, stderr=writer, preexec_fn=close)
    os.close(writer)
    assert done.returncode == 0 and list(map(status, batch.results())) == [200, 200]


def test_flags_may_come_from_a_file(batch, tmp_path):
    batch.write(completion("a"))
    (tmp_path / "flags.yaml").write_text("max-num-seqs: 3")
    assert batch.run("--config", str(tmp_path / "flags.yaml")) == 0
    assert batch.engines[0].args.max_num_seqs == 3


def test_the_flags_that_shape_replies_apply(batch):
    body = {"messages": HI, "max_tokens": 1}
    batch.write({"custom_id": "a", "url": "/v1/chat/completions", "body": body})
    batch.run("--response-role", "oracle", "--enable-auto-tool-choice")
    (choice,) = batch.results()[0]["response"]["body"]["choices"]
    assert choice["message"]["role"] == "oracle"


def test_the_input_may_be_a_pipe(batch):
    os.mkfifo(batch.input)
    writer = threading.Thread(target=batch.write, args=[completion("piped")], daemon=True)
    writer.start()
    batch.run()
    assert [result["custom_id"] for result in batch.results()] == ["piped"]


@pytest.mark.parametrize(
    ("text", "words"), [(None, "Cannot read"), ("", "no requests"), ("id,prompt\n", "no requests")]
)
def test_an_input_without_requests_is_refused_before_the_model_loads(batch, capsys, text, words):
    if text is not None:
        batch.input.write_text(text)
    assert batch.run() == 1 and words in capsys.readouterr().err
    assert not batch.engines and not batch.output.exists()


@pytest.mark.parametrize(("name", "words"), [("", "regular file"), ("no/out", "Cannot write")])
def test_so_is_an_output_that_cannot_be_written(batch, capsys, name, words):
    batch.write(completion("a"))
    batch.output = batch.output.parent / name
    assert batch.run() == 1 and words in capsys.readouterr().err and not batch.engines


def test_an_embedder_answers_the_pooling_routes_and_its_batch_resumes(batch, small_models):
    batch.model = load_small(small_models["embedder"])
    bodies = {
        "/v1/embeddings": {"input": ["a", "b", "c"]},
        "/score": {"text_1": "a", "text_2": ["b", "c"]},
        "/v1/rerank": {"query": "a", "documents": ["b", "c"]},
    }
    batch.write(*({"custom_id": url, "url": url, "body": body} for url, body in bodies.items()))
    assert batch.run("--max-num-seqs", "2", "--max-num-queued-reqs", "1") == 0
    kept = batch.output.read_text().splitlines(keepends=True)[::2]
    batch.output.write_text("".join(kept))
    assert batch.run() == 0 and batch.output.read_text().splitlines(keepends=True)[::2] == kept
    embedded, scored, ranked = (result["response"]["body"] for result in batch.results())
    first, *others = (np.array(entry["embedding"]) for entry in embedded["data"])
    cosines = [entry["score"] for entry in scored["data"]]
    assert cosines == pytest.approx([first @ other for other in others], abs=1e-5)
    assert ranked["results"][0]["relevance_score"] == max(cosines)
