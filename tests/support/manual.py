"""Reads a Markdown page as GitHub and a shell would: its links, anchors, examples and commands."""

import itertools
import re
import shlex
from collections import Counter
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

_SHELLS = {"sh", "bash", "shell", "console"}
_OPERATORS = "();<>|&\n"
# The word where a command may start, perhaps after a prompt, variables, a folder or `python -m`.
_COMMAND = re.compile(
    r"(?:^|[;|&(]|\bdo )\s*(?:\$ )?(?:\w+=\S* +)*(?:\S*/|\S*python3? -m )?tokenmill ", re.MULTILINE
)
_STAND_IN = re.compile(r"\$\w+|\$\{\w+\}|^[A-Z]$")  # `$n`, or the N of `--replicas N`.


class Page:
    def __init__(self, path):
        self.path = path
        self._blocks = MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))
        self._spans = [span for block in self._blocks for span in block.children or ()]

    def anchors(self):
        seen = Counter()
        for opening, title in itertools.pairwise(self._blocks):
            if opening.type == "heading_open":
                words = (s.content for s in title.children if s.type in ("text", "code_inline"))
                slug = re.sub(r"[^\w\- ]", "", "".join(words).lower()).replace(" ", "-")
                yield f"{slug}-{seen[slug]}" if seen[slug] else slug
                seen[slug] += 1

    def links(self):
        for token in self._blocks + self._spans:
            if token.type in ("html_block", "html_inline"):
                yield from re.findall(r'\b(?:href|src|srcset)="([^"]*)"', token.content)
            elif target := token.attrs.get("href") or token.attrs.get("src"):
                yield target

    def broken_links(self):
        """Of the relative ones."""
        return [link for link in self.links() if not self._resolves(urlsplit(link))]

    def examples(self, *languages):
        return [b.content for b in self._blocks if b.type == "fence" and b.info in languages]

    def fences(self):
        """The language and the text of every example, in order."""
        return [(b.info, b.content) for b in self._blocks if b.type == "fence"]

    def code_spans(self):
        return [span.content for span in self._spans if span.type == "code_inline"]

    def commands(self):
        """The arguments of each `tokenmill` command in a shell example."""
        return [words for script in self.examples(*_SHELLS) for words in _commands_in(script)]

    def mentions(self):
        """The same for code in running text, where arguments may be left out."""
        spans = (span.replace(" ...", "") for span in self.code_spans())
        return [words for span in spans for words in _commands_in(span)]

    def _resolves(self, link):
        if link.scheme or link.netloc:
            return True
        target = self.path.parent / unquote(link.path) if link.path else self.path
        if link.fragment and target.suffix == ".md" and target.exists():
            return unquote(link.fragment) in Page(target).anchors()
        return target.exists()


def _commands_in(script):
    script = re.sub(r" \d>", " >", script.replace("\\\n", " "))
    for start in _COMMAND.finditer(script):
        lexer = shlex.shlex(script[start.end() :], posix=True, punctuation_chars=_OPERATORS)
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
        words = itertools.takewhile(lambda word: not word.startswith(("#", *_OPERATORS)), lexer)
        yield [_STAND_IN.sub("1", word) for word in words]
