"""After any kill, nothing is lost or doubled, and no other file is mixed in or overwritten."""

import dataclasses
import fcntl
import json
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.batch.lines import completion, status, texts
from tests.support.http_client import wait_until
from tests.support.steered_runner import PATIENCE_SECONDS, SteeredRunner
from tokenmill.api.memory import MemoryFullError
from tokenmill.batch import answer
from tokenmill.batch.input import BatchInput
from tokenmill.batch.output import BatchOutput, BatchResult

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def finished(batch):
    """The bytes of a whole run, whose four lines sample one prompt without a seed."""
    batch.write(*map(completion, "abcd"))
    assert batch.run() == 0
    return batch.output.read_bytes()


def test_a_cut_at_any_byte_keeps_exactly_the_whole_lines(batch, finished):
    with tempfile.TemporaryFile() as spool:
        requests = BatchInput(batch.input, spool)
    for size in range(len(finished) // 2 + 100):
        batch.output.write_bytes(finished[:size])
        with BatchOutput.open(batch.output, requests) as output:
            assert output.num_done == finished.count(b"\n", 0, size)
            output.append(BatchResult(3, "d"), None)
        *whole, _ = batch.output.read_bytes().splitlines(keepends=True)
        assert b"".join(whole) == finished[: finished.rfind(b"\n", 0, size) + 1]
        assert batch.results()[-1]["custom_id"] == "d"


@pytest.mark.parametrize("tail", [0, 10, 100, -1, None])
def test_a_resumed_batch_has_the_samples_of_an_unbroken_one(batch, finished, tail):
    expected = texts(batch.results())
    assert len({text for _, text in expected}) == 4
    a, b, c, _ = finished.splitlines(keepends=True)
    batch.output.write_bytes(c + a + (b"\0" * 99 if tail is None else b[:tail]))
    assert batch.run() == 0
    assert texts(batch.results()) == expected
    assert batch.output.read_bytes().splitlines(keepends=True)[::2] == [a, c]
    assert batch.engines[-1].stats().counters.generation_tokens == 2 * 4


def test_a_finished_batch_runs_nothing_even_if_its_input_was_saved_anew(batch, finished):
    batch.input.write_text(
        json.dumps([*map(completion, "abcd")], indent=1), "utf-16", newline="\r\n"
    )
    assert batch.run() == 0
    assert batch.output.read_bytes() == finished
    assert batch.engines[-1].stats().counters.prompt_tokens == 0


@pytest.mark.parametrize("first_line", [b"", b"\r\n"])
def test_an_output_that_an_editor_saved_ends_up_clean(batch, finished, first_line):
    _, *kept = finished.splitlines(keepends=True)
    batch.output.write_bytes(b"\xef\xbb\xbf" + first_line + b"".join(kept).replace(b"\n", b"\r\n"))
    assert batch.run() == 0
    again, *others = batch.output.read_bytes().splitlines(keepends=True)
    assert again.startswith(b'{"id"') and others == kept


@pytest.fixture
def mishaps(monkeypatch):
    """A list with one item for each time that the prompt "Metals:" is still to fail."""
    remaining, complete = [], answer.complete

    def unlucky(job):
        if remaining and "Metals:" in str(job.submissions):
            raise remaining.pop()
        return complete(job)

    monkeypatch.setattr(answer, "complete", unlucky)
    monkeypatch.setattr(answer, "RETRY_SECONDS", 0)
    return remaining


def test_a_mishap_is_retried(batch, mishaps):
    batch.write(completion("a", "Metals:"))
    mishaps += [MemoryError()] * (answer.MAX_ATTEMPTS - 1)
    assert batch.run() == 0 and list(map(status, batch.results())) == [200] and not mishaps


def test_a_line_waits_for_memory_that_other_lines_hold(batch, mishaps):
    batch.write(completion("a", "Metals:"))
    mishaps += [MemoryFullError("Full.")] * 2 * answer.MAX_ATTEMPTS
    assert batch.run() == 0 and list(map(status, batch.results())) == [200] and not mishaps


def test_a_mishap_that_lasts_is_left_for_a_resume(batch, mishaps, capsys, caplog):
    batch.write(completion("a"), completion("b", "Metals:"), completion("c"))
    mishaps += [MemoryError()] * answer.MAX_ATTEMPTS
    assert batch.run() == 1 and "lacks 1 of 3 results" in capsys.readouterr().err
    assert [result["custom_id"] for result in batch.results()] == ["a", "c"]
    assert "Line 2 is left without a result" in caplog.text
    assert batch.run() == 0 and list(map(status, batch.results())) == [200] * 3


def test_a_stored_failure_of_the_server_is_run_again(batch, finished):
    expected, (first, *others) = texts(batch.results()), batch.results()
    first |= {"response": {"status_code": 500, "body": {}}, "error": {"message": "It failed."}}
    batch.output.write_text("".join(f"{json.dumps(line)}\n" for line in [first, *others]))
    assert batch.run() == 0 and texts(batch.results()) == expected


def assert_left_alone(batch, capsys, words, *flags):
    before, num_engines = batch.output.read_bytes(), len(batch.engines)
    assert batch.run(*flags) == 1 and words in capsys.readouterr().err
    assert batch.output.read_bytes() == before and len(batch.engines) == num_engines


def test_the_output_of_another_input_is_left_alone(batch, finished, capsys):
    batch.output.write_bytes(finished[:-50])
    same = list(map(completion, "abcd"))
    for rows in ([*same[:3], completion("d", "Metals:")], same[:3], [*same, same[0]], same[::-1]):
        batch.write(*rows)
        assert_left_alone(batch, capsys, "different input")
    batch.write("", same[0], completion("b", "Metals:"), *same[2:])
    assert_left_alone(batch, capsys, "its line 3 is another now")
    batch.output.write_bytes(finished[:50])
    assert_left_alone(batch, capsys, "not a result for this input")


def test_any_other_file_is_left_alone(batch, finished, capsys):
    openais = b'{"id":"batch_req_abc123","custom_id":"a","response":null,"error":null}\n'
    for content in (b"notes", b"notes\n", b"\xff\xfe\n", openais, finished + b"notes"):
        batch.output.write_bytes(content)
        assert_left_alone(batch, capsys, "not a result")
    batch.output.write_bytes(finished * 2)
    assert_left_alone(batch, capsys, "Line 5")
    batch.output = batch.input
    assert_left_alone(batch, capsys, "not a result")


def test_two_runs_cannot_share_an_output(batch, finished, capsys):
    with batch.output.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_left_alone(batch, capsys, "Another run-batch")


def test_a_dead_engine_stops_the_batch_and_fails_no_line(batch, capsys):
    healthy, runner = batch.model, SteeredRunner(batch.model.runner)
    runner.failure = RuntimeError("planted")
    batch.model = dataclasses.replace(healthy, runner=runner)
    batch.write(*map(completion, "abcd"))
    assert batch.run() == 1 and "planted" in capsys.readouterr().err
    assert batch.results() == []
    batch.model = healthy
    assert batch.run() == 0 and list(map(status, batch.results())) == [200] * 4


def test_a_process_that_is_stopped_again_and_again_loses_and_doubles_nothing(batch):
    batch.write(*(completion(index, max_tokens=30) for index in range(500)))
    batch.run()
    expected = texts(batch.results())
    batch.output.write_bytes(b"")
    command = [sys.executable, "-m", "tokenmill", *batch.words("--max-num-seqs=2", "--threads=1")]

    def whole_lines():
        return batch.output.read_bytes().split(b"\n")[:-1]

    def fill_the_disk():
        # The copy of the input must still fit, or the run would end before its first result.
        room = batch.output.stat().st_size + batch.input.stat().st_size + 30_000
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    for stop, exit_status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        goal = len(whole_lines()) + 3
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda goal=goal: len(whole_lines()) >= goal, "more results")
            process.send_signal(stop)
            assert process.wait(PATIENCE_SECONDS) == exit_status
    full = subprocess.run(command, capture_output=True, text=True, preexec_fn=fill_the_disk)
    assert full.returncode == 1 and "Traceback" not in full.stderr
    assert f"Cannot write to {batch.output}:" in full.stderr

    kept = whole_lines()
    assert batch.run() == 0 and texts(batch.results()) == expected
    assert 6 < len(kept) < 500 and set(kept) <= set(whole_lines())


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_a_stored_output_still_resumes(batch, sample):
    """These files stay as they are. A new format gets a folder of its own."""
    shutil.copy(sample / "in.jsonl", batch.input)
    text, info = (sample / "out.jsonl").read_text(), batch.model.info
    # On another kind of CPU they would rightly be refused.
    for key, value in {
        "kernels": info.target,
        "format": info.weight_format,
        "weights": info.weight_digest[:12],
    }.items():
        text = re.sub(f'"{key}":"[^"]*"', f'"{key}":"{value}"', text)
    batch.output.write_text(text)
    *stored, torn = batch.output.read_bytes().split(b"\n")
    assert batch.run() == 0
    assert torn and stored and set(stored) < set(batch.output.read_bytes().split(b"\n"))
    assert [(result["custom_id"], status(result)) for result in batch.results()] == [
        ("chat", 200),
        (None, None),
        (3, 200),
        ("too hot", 400),
        ("no body", None),
        ("responses", 200),
        ("chat", 200),
    ]
