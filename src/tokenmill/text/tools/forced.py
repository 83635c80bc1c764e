"""Calls that `tool_choice` demands, held to their schemas by a grammar.

They have the model's own format if that can express the schemas. Otherwise they are plain JSON,
which any model can write: a named call is only its arguments, and required calls are an array.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible
from tokenmill.text.tools.calls import ToolFormat, read_json_calls
from tokenmill.text.tools.held import HeldTools
from tokenmill.text.tools.offer import Offer


def forcing_constraint(
    offer: Offer,
    held: HeldTools,
    parallel_calls: bool,
    own: ToolFormat | None,
    added_ids: Mapping[str, int],
) -> tuple[dict[str, Any], bool]:
    """Keyword arguments for `GrammarCompiler.compile`, and whether they force plain JSON."""
    parallel_calls &= offer.choice == "required"
    if own is not None:
        with contextlib.suppress(Inexpressible):
            grammar = CallGrammar(held.by_name, added_ids, "forced", parallel_calls)
            return {"grammar": grammar.finish(own.grammar(grammar))}, False
    if offer.choice == "named":
        (arguments,) = held.by_name.values()
        return {"json": arguments.schema}, True
    grammar = CallGrammar(held.by_name, added_ids, "forced", parallel_calls)
    return {"grammar": grammar.finish(grammar.json_calls())}, True


def read_plain_calls(reader: Reader, reply: ReplyWriter, offer: Offer) -> Reading[None]:
    if offer.choice == "required":
        yield from read_json_calls(reader, reply)
    elif (yield from reader.peek()):  # Nothing follows a thought that was cut off.
        (name,) = offer.functions
        reply.start_call(name)
        yield from reader.copy_rest(reply.arguments)
