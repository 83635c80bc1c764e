"""The answers of a run with another model, other settings or another input never pass for new."""

import json
import shutil

import pytest

from tests.batch.conftest import Batch
from tests.batch.lines import completion, status, texts
from tests.support.tiny_model import TINY_CONFIG, llama_tensors, write_adapter, write_llama
from tokenmill.cli import main

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


@pytest.fixture
def real(tmp_path, tiny_loaded):
    """A batch that loads its model as the flags say."""
    return Batch(tmp_path, tiny_loaded)


def assert_refused(batch, capsys, words, *flags):
    before = batch.output.read_bytes()
    capsys.readouterr()
    assert batch.run(*flags) == 1
    error = capsys.readouterr().err
    assert words in error and "--keep-answers" in error and batch.output.read_bytes() == before


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--served-model-name", "other"], "name (tiny then, other now)."),
        (["--seed", "1"], "in --seed (0 then, 1 now)."),
        (["--default-chat-template-kwargs.a", "1"], "in --default-chat-template-kwargs."),
        (["--logprobs-mode", "raw_logits"], "in --logprobs-mode."),
    ],
)
def test_other_flags_are_named_and_can_be_overruled(batch, capsys, flags, words, is_whole):
    batch.write(*map(completion, "abc"))
    assert batch.run() == 0
    if not is_whole:
        batch.output.write_bytes(batch.output.read_bytes()[:-50])
    kept = batch.output.read_bytes().rpartition(b"\n")[0]
    assert_refused(batch, capsys, words, *flags)
    assert batch.run(*flags, "--keep-answers") == 0
    assert batch.output.read_bytes().startswith(kept) and len(batch.results()) == 3


def test_what_was_loaded_is_compared_and_not_how_it_was_named(real, capsys, tmp_path):
    real.write(completion("a"), {"custom_id": "b", "url": "/v1/chat/completions", "body": CHAT})
    assert real.run() == 0
    assert_refused(real, capsys, "in the weight format (", "--quantization", "int8")
    assert_refused(real, capsys, "in the chat template.", "--chat-template", "{{ messages }}")
    assert_refused(real, capsys, "generation or", "--override-generation-config.top_k", "2")
    command, _, *flags = real.words("--threads", "1", "--max-model-len", "99")
    copy = shutil.copytree(real.model.config.model, tmp_path / "copy")
    assert main([command, str(copy), *flags]) == 0
    write_llama(copy, TINY_CONFIG, llama_tensors(TINY_CONFIG, seed=1))
    assert main([command, str(copy), *flags]) == 1
    assert "in the model's weights." in capsys.readouterr().err


def test_each_answer_is_held_to_its_own_adapter(real, capsys, tmp_path):
    flags = ["--enable-lora", "--lora-modules", f"tuned={write_adapter(tmp_path / 'lora')}"]
    real.write(completion("a"), completion("b", model="tuned"))
    assert real.run() == 0 and list(map(status, real.results())) == [200, 404]
    for _ in range(2):
        assert real.run(*flags) == 0 and list(map(status, real.results())) == [200, 200]
    write_adapter(tmp_path / "lora", seed=9)
    assert_refused(real, capsys, "in the adapter.", *flags)


def test_a_longer_context_answers_refused_lines_and_is_named_for_cut_ones(real, capsys):
    real.write(completion("short"), completion("long", "word " * 40))
    assert real.run("--max-model-len", "32") == 0
    short, long = real.results()
    assert status(long) == 400 and real.run("--max-model-len", "64") == 0
    assert real.results()[0] == short and list(map(status, real.results())) == [200, 200]
    real.output.unlink()
    real.write(completion("cut", max_tokens=-1))
    assert real.run("--max-model-len", "32") == 0
    assert_refused(real, capsys, "filled (32 then, 64 now)", "--max-model-len", "64")


def test_answers_follow_their_requests_into_an_edited_input(batch, capsys):
    a, b, c = (completion(name, name * 3, echo=True) for name in "abc")
    batch.write(a, b, c, c)
    assert batch.run() == 0
    old = batch.results()
    batch.write(completion("new"), c, completion("b", "Metals:", echo=True), a, c)
    assert_refused(batch, capsys, "its line 1 is another now")
    for _ in range(2):
        assert batch.run("--keep-answers") == 0
        results = batch.results()
        assert [results[index] for index in (3, 1, 4)] == [old[0], old[2], old[3]]
        assert texts(results)[2][1].startswith("Metals:") and len(results) == 5
        assert json.loads(batch.output.with_name("out.jsonl.old").read_text()) == old[1]


def test_an_output_of_the_first_format_is_judged_by_its_answers(batch, capsys):
    batch.write(*(completion(index) for index in range(12)), completion("two", ["a", "b"]))
    assert batch.run() == 0
    lines = [{k: v for k, v in line.items() if k != "tokenmill"} for line in batch.results()]
    batch.output.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert_refused(batch, capsys, "line 1 of the input that this run does not", "--seed", "1")
    assert batch.run() == 0 and batch.results() == lines
    batch.write(completion("other"))
    assert batch.run("--keep-answers") == 1 and batch.results() == lines


def test_an_output_of_the_first_format_is_kept_whole_though_its_digits_differ(batch, capsys):
    batch.write(*(completion(index, logprobs=0) for index in range(4)))
    assert batch.run() == 0
    *old, last = [{k: v for k, v in line.items() if k != "tokenmill"} for line in batch.results()]
    old[0]["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"][0] -= 1e-5
    batch.output.write_text("".join(f"{json.dumps(line)}\n" for line in old))
    assert_refused(batch, capsys, "line 1 of the input that this run does not repeat")
    assert batch.run("--keep-answers") == 0
    assert batch.results()[:3] == old and texts(batch.results()[3:]) == texts([last])


def test_each_kind_of_line_that_another_release_answered_is_run_again(batch, capsys):
    rows = [completion(index) for index in range(21)]
    rows[10] = completion("rare", stop=["never"])
    batch.write(*rows)
    assert batch.run() == 0
    lines = batch.results()
    for line in lines:
        line["tokenmill"]["release"] = "0.0.1"
    batch.output.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert batch.run() == 0 and batch.results() == lines
    lines[10]["response"]["body"]["choices"][0]["text"] = "as that release had it"
    batch.output.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert_refused(batch, capsys, "line 11 of the input that this run does not repeat")


def test_a_later_format_is_left_alone(batch, capsys):
    batch.write(completion("a"))
    batch.run()
    batch.output.write_text(batch.output.read_text().replace('"format":2', '"format":3'))
    assert batch.run("--keep-answers") == 1 and "later release" in capsys.readouterr().err
