import io
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from tests.api.helpers import generate_one, greedy
from tests.support.tiny_model import write_adapter
from tokenmill import LLM
from tokenmill.cli import main
from tokenmill.lora.request import LoRARequest

GREEDY = ["--temperature", "0", "--max-tokens", "12"]


def chat(llm, *turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return llm.chat(messages, greedy(12), use_tqdm=False)[0].outputs[0].text


def test_the_answer_goes_to_stdout_and_the_speed_to_stderr(tiny_folder, llm, capsys):
    assert main(["run", str(tiny_folder), *GREEDY, "Hello"]) == 0
    out, err = capsys.readouterr()
    assert out == chat(llm, "Hello") + "\n"
    assert re.match(r"\[12 tokens, [\d.]+ tokens/s", err)


def test_a_piped_prompt_can_be_continued_with_no_template(tiny_folder, llm, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Ça va".encode("utf-8-sig"))))
    assert main(["run", str(tiny_folder), "--raw", *GREEDY]) == 0
    assert capsys.readouterr().out == generate_one(llm, "Ça va", greedy(12)).outputs[0].text + "\n"


def test_an_adapter_that_is_named_answers(tiny_folder, capsys, tmp_path):
    lora = LoRARequest("a", 1, str(write_adapter(tmp_path)))
    flags = ["--enable-lora", "--lora-modules", f"a={tmp_path}", "--raw", *GREEDY]
    assert main(["run", str(tiny_folder), "Hi", *flags]) == 0
    adapting = LLM(str(tiny_folder), enable_lora=True)
    outputs = adapting.generate(["Hi"] * 2, greedy(12), lora_request=[lora, None], use_tqdm=False)
    adapted, plain = (output.outputs[0].text + "\n" for output in outputs)
    assert capsys.readouterr().out == adapted != plain


def test_files_go_before_the_prompt(tiny_folder, llm, capsys, monkeypatch, tmp_path):
    (tmp_path / "notes").write_text("Ça va\nbien\n", "utf-16", newline="\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Piped\n")))
    files = ["--file", str(tmp_path / "notes"), "--file", "-"]
    assert main(["run", str(tiny_folder), "Sum up", *files, *GREEDY]) == 0
    assert capsys.readouterr().out == chat(llm, "Ça va\nbien\n\nPiped\n\nSum up") + "\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read"),
        (b"\n", "empty"),
        (b"%PDF\xe2", "not UTF-8"),
        (b"PK\3\0", "not a text"),
    ],
)
def test_a_bad_file_is_named_before_the_model_is_sought(capsys, tmp_path, content, cause):
    if content:
        (tmp_path / "notes").write_bytes(content)
    assert main(["run", "no such model", "Sum up", "--file", str(tmp_path / "notes")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "notes" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Hi", "--top-p", "3"], "top_p"),
        ([" "], "empty"),
        (["Hi", "--enable-lora", "--lora-modules", "a=x", "b=y"], "one adapter"),
        (["Hi", "--raw", "--system", "Be brief."], "--system needs"),
        (["word " * 99, "--max-model-len", "64"], "maximum context length is 64"),
    ],
)
def test_a_mistake_is_one_line(tiny_folder, capsys, arguments, cause):
    assert main(["run", str(tiny_folder), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_chat_in_a_terminal_remembers_until_it_is_cleared(tiny_folder, llm):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"One\nTwo\n/clear\nTwo\n\x04")
    command = [sys.executable, "-m", "tokenmill", "run", tiny_folder, *GREEDY]
    shown = subprocess.check_output(command, stdin=terminal, timeout=120).decode()
    os.close(keyboard)
    os.close(terminal)
    first = chat(llm, "One")
    second, fresh = chat(llm, "One", first, "Two"), chat(llm, "Two")
    assert shown == f">>> {first}\n>>> {second}\n>>> >>> {fresh}\n>>> \n"


def test_ctrl_c_ends_an_answer_with_its_speed_and_no_traceback(tiny_folder):
    command = [sys.executable, "-m", "tokenmill", "run", tiny_folder, "Hi", "--temperature", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=120)
    assert process.returncode == 130
    assert re.fullmatch(r"\[\d+ tokens, .*\]\n", err.decode())
