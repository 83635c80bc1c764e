"""Chat templates, run in Jinja's sandbox with the settings and helpers they are written for."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.exceptions import VLLMValidationError
from tokenmill.utils.unicode import excerpt, require_unicode

# Appended to a message that is to be continued. If its space survives, so did the message's own.
_CUT_HERE = "TOKENMILL_CONTINUES_HERE "


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares the type.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _raise_exception


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    try:
        return _SANDBOX.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise VLLMValidationError(
            f"The chat template is not valid Jinja{line}: {excerpt(error)}",
            parameter="chat_template",
        ) from error


def render(
    source: str,
    messages: Sequence[Any],
    variables: Mapping[str, Any],
    *,
    clock: Callable[[], datetime],
    add_generation_prompt: bool,
    continue_final_message: bool = False,
) -> str:
    if add_generation_prompt and continue_final_message:
        raise VLLMValidationError(
            "continue_final_message needs add_generation_prompt to be false: "
            "one continues the last message and the other starts a new one.",
            parameter="continue_final_message",
        )
    template = compile_template(source)
    context = plain_data(variables, "chat_template_kwargs") | {
        "messages": plain_data(messages, "messages"),
        "add_generation_prompt": add_generation_prompt,
        "strftime_now": lambda pattern: clock().strftime(pattern),
    }
    if continue_final_message:
        _mark_end(context["messages"])
    try:
        text = template.render(context)
    except Exception as error:  # A template is a program, and can raise anything.
        raise VLLMValidationError(
            f"The chat template failed on these messages: {excerpt(error)}", parameter="messages"
        ) from error
    require_unicode(text, "messages")
    return _cut_at_mark(text) if continue_final_message else text


def plain_data(value: object, parameter: str) -> Any:
    """A copy made of JSON's types alone, so that a template can reach no object's methods."""
    try:
        return msgspec.to_builtins(value, enc_hook=_unwrap)
    except (TypeError, ValueError, RecursionError) as error:
        raise VLLMValidationError(
            f"{parameter} must be plain JSON data: {excerpt(error)}", parameter=parameter
        ) from error


def _unwrap(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "model_dump"):  # A message that the OpenAI client returned.
        return value.model_dump(exclude_none=True)
    raise TypeError(f"found a {type(value).__name__}")


def _mark_end(messages: Sequence[Any]) -> None:
    match messages:
        case [*_, {"content": str()} as message]:
            message["content"] += _CUT_HERE
        case [*_, {"content": [*_, {"text": str()} as part]}]:
            part["text"] += _CUT_HERE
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
