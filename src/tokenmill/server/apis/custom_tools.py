"""A custom tool takes free text. To the model it is a function with one string parameter."""

from collections.abc import Mapping

from tokenmill.exceptions import VLLMValidationError
from tokenmill.server.apis.toolbox import as_object, function_of, quote
from tokenmill.server.jobs.request import JsonObject
from tokenmill.server.model import ServedModel
from tokenmill.text.reply.parser import Call, CallCheck
from tokenmill.utils.cancellation import check_cancelled

MAX_GRAMMARS = 64  # Each is compiled by itself.
_INPUT = "input"
_PARAMETERS = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}


def custom_function(
    name: str, texts: list[str | None], syntax: str | None, grammar: str | None
) -> JsonObject:
    """`texts` are the paragraphs of its description."""
    texts = [*texts, f"Put the tool's whole input, as plain text, in `{_INPUT}`."]
    if grammar:
        texts.append(f"It must match this {syntax or 'lark'} grammar:\n{grammar}")
    return function_of(name, texts, _PARAMETERS)


def custom_constraint(syntax: str | None, grammar: str) -> JsonObject:
    return {"regex" if syntax == "regex" else "grammar": grammar}


def input_checks(model: ServedModel, grammars: Mapping[str, JsonObject]) -> list[CallCheck]:
    """No grammar can be enforced inside a JSON string, so each call is checked when it ends."""
    if len(grammars) > MAX_GRAMMARS:
        message = f"A request may have at most {MAX_GRAMMARS} custom tools with a grammar."
        raise VLLMValidationError(message, parameter="tools")
    matchers, compiler = {}, model.llm.grammars
    if compiler is None:  # There is no tokenizer either, so the chat will be refused.
        return []
    for name, constraint in grammars.items():
        check_cancelled()
        try:
            matchers[name] = compiler.compile(**constraint)
        except VLLMValidationError as error:
            raise VLLMValidationError(f"{quote(name)}: {error}", parameter="tools") from None

    def check(call: Call) -> None:
        if call.name in matchers and not matchers[call.name].matches(custom_input(call.arguments)):
            raise VLLMValidationError(
                f"The model called {quote(call.name)} with input that breaks its grammar, "
                "or takes too much work to check.",
                parameter="tools",
            )

    return [check] if matchers else []


def ask_for_input(name: str) -> str:
    """What the model is told when a tool's grammar constrains its whole answer."""
    return f"Answer only with the input for {name}."


def custom_arguments(text: str) -> JsonObject:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """If the model did not put it where it was told to, the tool gets all that it wrote."""
    value = as_object(arguments).get(_INPUT)
    return value if isinstance(value, str) else arguments
