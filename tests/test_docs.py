"""The README and docs/ against the product: links, command lines and Python examples."""

import ast
import re
import sys
from pathlib import Path

import pytest

from tests.support.manual import Page
from tokenmill import cli

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): Page(path)
    for path in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
}
MODEL_NAME = re.compile(r'"HuggingFaceTB/[\w.-]+"')
SERVING_PACKAGES = ("tokenmill.server", "tokenmill.replicas")


def needs_no_server(example):
    """True if it uses the Python API, and nothing else but the standard library."""
    modules = set()
    for node in ast.walk(ast.parse(example)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    return packages == {"tokenmill"} and not any(m.startswith(SERVING_PACKAGES) for m in modules)


@pytest.fixture
def complaint(monkeypatch, capsys):
    """What `tokenmill WORDS` prints when it refuses its arguments, else None. It runs nothing."""

    def parse(words):
        if not words[0].startswith("-"):
            monkeypatch.setattr(f"tokenmill.cli.{words[0].replace('-', '_')}.run", lambda _: 0)
        try:
            status = cli.main(words)
        except SystemExit as stop:
            status = stop.code
        return capsys.readouterr().err if status else None

    return parse


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    assert PAGES[name].broken_links() == []


@pytest.mark.parametrize(
    "name", [n for n, page in PAGES.items() if page.commands() + page.mentions()]
)
def test_command_lines_parse(name, complaint):
    for words in PAGES[name].commands():
        assert complaint(words) is None, words
    for words in PAGES[name].mentions():
        refusal = complaint(words)
        assert refusal is None or re.search("are required|expected .*argument", refusal), words


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{name}-{number}")
        for name, page in PAGES.items()
        for number, example in enumerate(page.examples("python"), start=1)
        if needs_no_server(example)
    ],
)
def test_python_examples_run(example, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(MODEL_NAME.sub(repr(str(tiny_folder)), example), {"__name__": "__main__"})


def test_the_checks_find_the_faults_of_a_bad_page(tmp_path, complaint):
    path = tmp_path / "bad.md"
    path.write_text(
        "# The `LLM`, again!\n# The `LLM`, again!\n"
        "[a](#the-llm-again) [b](bad.md#the-llm-again-1) [c](https://example.com/absent)\n"
        '[d](bad.md#absent) ![e](absent.png) <img src="absent.svg"> `tokenmill serve --port N`\n'
        "```sh\n"
        "pip install tokenmill && KEY=1 tokenmill run m 'a; b' \\\n --seed $n 2>log  # It's fine.\n"
        "tokenmill serve m --prot 80\n"
        "```\n"
    )
    page = Page(path)
    assert page.broken_links() == ["bad.md#absent", "absent.png", "absent.svg"]
    assert page.mentions() == [["serve", "--port", "1"]]
    good, bad = page.commands()
    assert good == ["run", "m", "a; b", "--seed", "1"]
    assert "unknown flag --prot" in complaint(bad)
    assert needs_no_server("import asyncio\nfrom tokenmill import LLM")
    assert not needs_no_server("import openai, tokenmill")
