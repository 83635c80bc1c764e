"""Chat templates, run in Jinja's sandbox with the settings and helpers they are written for."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.exceptions import VLLMValidationError
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.unicode import excerpt, require_unicode

MAX_PROMPT_CHARACTERS = 32 << 20
MAX_LOOP_TURNS = 2_000_000  # Some templates search all of the messages for each one of them.

_TURNS = "_tokenmill_turns"  # The variable that counts them, and the filter that uses it.
# Appended to a message that is to be continued. If its space survives, so did the message's own.
_CUT_HERE = "TOKENMILL_CONTINUES_HERE "


class TemplateRefusal(VLLMValidationError):
    """The template raised an error. It might accept the same messages in another form."""


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares the type.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if indent is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options)
    return _join_within_limit(encoder.iterencode(value))  # Indenting multiplies deep data.


def _join_within_limit(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        check_cancelled()
        kept.append(piece)
        size += len(piece)
        if size > MAX_PROMPT_CHARACTERS:
            raise _over_limit(f"writes more than {MAX_PROMPT_CHARACTERS:,} characters")
    return "".join(kept)


@jinja2.pass_context
def _count_turns(context: Context, items: Iterable[object]) -> Iterator[object]:
    """Every loop of a template runs over this."""
    turns = context[_TURNS]
    for item in items:
        check_cancelled()
        if next(turns) >= MAX_LOOP_TURNS:
            raise _over_limit(f"loops more than {MAX_LOOP_TURNS:,} times")
        yield item


def _over_limit(problem: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"The chat template {problem} on these messages, which is the limit.", parameter="messages"
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.filters[_TURNS] = _count_turns
_SANDBOX.globals["raise_exception"] = _raise_exception


class CompiledTemplate(NamedTuple):
    program: jinja2.Template
    names: Set[str]  # The variables and attributes that it reads.
    literals: Set[str]  # The texts that it holds.
    cuts: Set[str]  # Those that it removes from a text, with `replace` or `split`.


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> CompiledTemplate:
    try:
        tree = _SANDBOX.parse(source)
        names = {node.name for node in tree.find_all(nodes.Name)}
        names |= {node.attr for node in tree.find_all(nodes.Getattr)}
        literals = {node.data for node in tree.find_all(nodes.TemplateData)}
        literals |= {it.value for it in tree.find_all(nodes.Const) if isinstance(it.value, str)}
        cuts = set(_cuts(tree))
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, _TURNS, [], [], None, None, lineno=loop.lineno)
        tree.set_environment(_SANDBOX)
        return CompiledTemplate(_SANDBOX.from_string(tree), names, literals, cuts)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise VLLMValidationError(
            f"The chat template is not valid Jinja{line}: {excerpt(error)}",
            parameter="chat_template",
        ) from error


def _cuts(tree: nodes.Template) -> Iterator[str]:
    calls = [(getattr(it.node, "attr", None), it.args) for it in tree.find_all(nodes.Call)]
    for call in calls + [(it.name, it.args) for it in tree.find_all(nodes.Filter)]:
        match call:
            case "replace", [nodes.Const(value=str(cut)), nodes.Const(value=""), *_] if cut:
                yield cut
            case "split", [nodes.Const(value=str(cut)), *_] if cut.strip():
                yield cut


def render(
    source: str,
    messages: Sequence[Any],
    variables: Mapping[str, Any],
    *,
    clock: Callable[[], datetime],
    add_generation_prompt: bool,
    continue_final_message: bool = False,
) -> str:
    """`messages` and `variables` must be plain data: a template can call any method it reaches."""
    if add_generation_prompt and continue_final_message:
        raise VLLMValidationError(
            "continue_final_message needs add_generation_prompt to be false: "
            "one continues the last message and the other starts a new one.",
            parameter="continue_final_message",
        )
    template = compile_template(source).program
    context = {
        **variables,
        "messages": _with_end_marked(messages) if continue_final_message else messages,
        "add_generation_prompt": add_generation_prompt,
        "strftime_now": lambda pattern: clock().strftime(pattern),
        _TURNS: itertools.count(),
    }
    try:
        text = _join_within_limit(template.generate(context))
    except (VLLMValidationError, MemoryError):
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise TemplateRefusal(
            f"The chat template failed on these messages: {excerpt(error)}", parameter="messages"
        ) from error
    require_unicode(text, "messages")
    return _cut_at_mark(text) if continue_final_message else text


def _with_end_marked(messages: Sequence[Any]) -> list[Any]:
    match messages:
        case [*earlier, {"content": str(text)} as last]:
            return [*earlier, {**last, "content": text + _CUT_HERE}]
        case [*earlier, {"content": [*parts, {"text": str(text)} as part]} as last]:
            return [*earlier, {**last, "content": [*parts, {**part, "text": text + _CUT_HERE}]}]
        case _:
            raise VLLMValidationError(
                "continue_final_message needs a last message with text.",
                parameter="continue_final_message",
            )


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CUT_HERE.rstrip())
    if not mark:
        raise VLLMValidationError(
            "The chat template leaves out the last message, so it cannot be continued.",
            parameter="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
