"""Calls that `tool_choice` demands. A grammar forces plain JSON, so any model can make them.

A named call is only its arguments. Required calls are an array of names and arguments.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill.text.grammar.schema import JsonStyle, prepare_schema
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.calls import read_json_calls
from tokenmill.text.tools.offer import Offer

_COMBINING_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})


def forcing_constraint(offer: Offer, parallel_calls: bool) -> dict[str, Any]:
    """Keyword arguments for `GrammarCompiler.compile`."""
    if offer.choice == "named":
        (function,) = offer.functions.values()
        return {"json": _arguments_schema(function)}
    more_calls = '("," " "? call)*' if parallel_calls else ""
    rules = [
        f'start: "[" call {more_calls} "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(offer.functions))),
    ]
    # Each schema stays a document of its own, so that its references keep their meaning.
    for index, (name, function) in enumerate(offer.functions.items()):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        schema = prepare_schema(_arguments_schema(function), JsonStyle(), "tools")
        rules.append(f'call_{index}: {json.dumps(opening)} %json {json.dumps(schema)} "}}"')
    return {"grammar": "\n".join(rules)}


def read_forced_calls(reader: Reader, reply: ReplyWriter, offer: Offer) -> Reading[None]:
    if offer.choice == "required":
        yield from read_json_calls(reader, reply)
    elif (yield from reader.peek()):  # Nothing follows a thought that was cut off.
        (name,) = offer.functions
        reply.start_call(name)
        yield from reader.copy_rest(reply.arguments)


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters that it lists, though a schema allows any others."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and _COMBINING_KEYWORDS.isdisjoint(schema)
    ):
        schema.setdefault("additionalProperties", False)
    return schema
