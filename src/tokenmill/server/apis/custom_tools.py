"""A custom tool takes free text. To the model it is a function with one string parameter."""

from tokenmill.server.apis.toolbox import as_object, function_of
from tokenmill.server.jobs.request import JsonObject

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


def ask_for_input(name: str) -> str:
    """What the model is told when a tool's grammar constrains its whole answer."""
    return f"Answer only with the input for {name}."


def custom_arguments(text: str) -> JsonObject:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """If the model did not put it where it was told to, the tool gets all that it wrote."""
    value = as_object(arguments).get(_INPUT)
    return value if isinstance(value, str) else arguments
