"""The schemas that calls are held to: those of forced calls, and of `strict` tools."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.grammar.schema.nodes import SchemaProblem
from tokenmill.text.grammar.schema.shapes import Compilation, Document
from tokenmill.text.grammar.schema.work import Work
from tokenmill.text.json_data import MAX_JSON_CHARACTERS, MAX_SCHEMA_DEPTH, measure
from tokenmill.text.reply.parser import Call
from tokenmill.text.tools.offer import Offer
from tokenmill.utils.unicode import excerpt

_REMARKS = ("type", "title", "description", "$schema")


def enforced_schemas(offer: Offer) -> dict[str, Document]:
    """By the name of the function."""
    schemas = {name: _schema_of(offer.functions[name]) for name in offer.enforced_names}
    measure(schemas, "tools", max_depth=MAX_SCHEMA_DEPTH, max_characters=MAX_JSON_CHARACTERS)
    documents, compilation = {}, Compilation()
    for name, schema in schemas.items():
        with blaming(name):
            document = documents[name] = Document(schema, compilation)
            document.validator.add(document.root.nodes)
    return documents


def check_call(enforced: Mapping[str, Document], call: Call) -> None:
    """Validates a finished call, since no grammar covers every way in which a model writes one."""
    if (document := enforced.get(call.name)) is None:
        return
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(call.arguments, parse_constant=int)  # So NaN is an error.
        if document.validator.is_valid(document.root.nodes, value, Work()):
            return
    raise VLLMValidationError(
        f"The model called {excerpt(call.name, 64)!r} with arguments that break its schema.",
        parameter="tools",
    )


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except SchemaProblem as problem:
        raise VLLMValidationError(
            f"The schema of the tool {excerpt(name, 64)!r} cannot be enforced: {problem}.",
            parameter="tools",
        ) from None


def _schema_of(function: dict[str, Any]) -> dict[str, Any]:
    """A tool that lists no properties takes no arguments, though that schema allows any."""
    parameters = function.get("parameters") or {"properties": {}}
    says_more = any(value for key, value in parameters.items() if key not in _REMARKS)
    is_empty = "properties" in parameters and not says_more
    return {"type": "object", **({"additionalProperties": False} if is_empty else {}), **parameters}
