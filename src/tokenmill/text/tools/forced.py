"""Calls that `tool_choice` demands, held to their schemas by a grammar.

They have the model's own format if that can express the schemas. Otherwise they are plain JSON,
which any model can write: a named call is only its arguments, and required calls are an array.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible, Schema
from tokenmill.text.tools.calls import ToolFormat, read_json_calls
from tokenmill.text.tools.offer import Offer


def forcing_constraint(
    offer: Offer, parallel_calls: bool, own: ToolFormat | None, added_ids: Mapping[str, int]
) -> tuple[dict[str, Any], bool]:
    """Keyword arguments for `GrammarCompiler.compile`, and whether they force plain JSON."""
    # This imports llguidance, which a server without forced calls need not wait for.
    from tokenmill.text.grammar.schema.prepare import loosen_schema

    schemas: dict[str, Schema | None] = {}
    for name, function in offer.functions.items():
        parameters = function.get("parameters") or {"properties": {}}
        schemas[name] = loosen_schema({"type": "object", **parameters}, name)
    parallel_calls &= offer.choice == "required"
    if own is not None:
        # The plain form is shorter, and reports a schema that is wrong in any form.
        with contextlib.suppress(Inexpressible, VLLMValidationError):
            grammar = CallGrammar(schemas, added_ids, parallel_calls)
            return {"grammar": grammar.finish(own.grammar(grammar))}, False
    if offer.choice == "named":
        return {"json": schemas.popitem()[1]}, True
    grammar = CallGrammar(schemas, added_ids, parallel_calls)
    return {"grammar": grammar.finish(grammar.json_calls())}, True


def read_plain_calls(reader: Reader, reply: ReplyWriter, offer: Offer) -> Reading[None]:
    if offer.choice == "required":
        yield from read_json_calls(reader, reply)
    elif (yield from reader.peek()):  # Nothing follows a thought that was cut off.
        (name,) = offer.functions
        reply.start_call(name)
        yield from reader.copy_rest(reply.arguments)
