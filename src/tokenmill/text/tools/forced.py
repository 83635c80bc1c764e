"""Calls that `tool_choice` demands. A grammar forces plain JSON, so any model can make them.

A named call is only its arguments. Required calls are an array of names and arguments.
"""

import json
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.json_data import MAX_JSON_CHARACTERS
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.calls import read_json_calls
from tokenmill.text.tools.offer import Offer


def forcing_constraint(offer: Offer, parallel_calls: bool) -> dict[str, Any]:
    """Keyword arguments for `GrammarCompiler.compile`."""
    # This imports llguidance, which a server without forced calls need not wait for.
    from tokenmill.text.grammar.schema.prepare import JsonStyle, loosen_schema, prepare_schema

    def arguments_schema(name: str) -> dict[str, Any]:
        parameters = offer.functions[name].get("parameters") or {"properties": {}}
        return loosen_schema({"type": "object", **parameters}, name)

    if offer.choice == "named":
        (name,) = offer.functions
        return {"json": arguments_schema(name)}
    more_calls = '("," " "? call)*' if parallel_calls else ""
    rules = [
        f'start: "[" call {more_calls} "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(offer.functions))),
    ]
    size = 0
    # Each schema stays a document of its own, so that its references keep their meaning.
    for index, name in enumerate(offer.functions):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        schema = prepare_schema(arguments_schema(name), JsonStyle(), "tools")
        rules.append(f'call_{index}: {json.dumps(opening)} %json {json.dumps(schema)} "}}"')
        size += len(rules[-1])
        if size > MAX_JSON_CHARACTERS:
            raise VLLMValidationError(
                f"The tools' schemas are longer than the limit of {MAX_JSON_CHARACTERS:,} "
                "characters for forced calls.",
                parameter="tools",
            )
    return {"grammar": "\n".join(rules)}


def read_forced_calls(reader: Reader, reply: ReplyWriter, offer: Offer) -> Reading[None]:
    if offer.choice == "required":
        yield from read_json_calls(reader, reply)
    elif (yield from reader.peek()):  # Nothing follows a thought that was cut off.
        (name,) = offer.functions
        reply.start_call(name)
        yield from reader.copy_rest(reply.arguments)
