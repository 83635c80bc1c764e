"""Calls with `tool_choice: "auto"`, where a response format or a strict tool needs a grammar."""

from collections.abc import Collection, Mapping

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible, Use
from tokenmill.text.tools.calls import ToolFormat
from tokenmill.text.tools.held import HeldTools
from tokenmill.text.tools.offer import Offer


def calls_grammar(
    offer: Offer,
    held: HeldTools,
    tool_format: ToolFormat,
    added_ids: Mapping[str, int],
    use: Use,
    free_ids: Collection[int] = (),
) -> str:
    """Calls in the model's own format, as Lark. Only strict tools' arguments are constrained."""
    functions = {name: held.by_name.get(name) for name in offer.functions}
    grammar = CallGrammar(functions, added_ids, use, free_ids=free_ids)
    try:
        if use != "free":
            return grammar.finish(tool_format.grammar(grammar))
        if tool_format.free_grammar:
            return grammar.finish(tool_format.free_grammar(grammar))
        return grammar.finish(grammar.among_text(tool_format.grammar(grammar)))
    except Inexpressible:
        raise VLLMValidationError(
            "A tool has a name that this model's calls cannot hold.", parameter="tools"
        ) from None


def read_calls_or_answer(
    reader: Reader, reply: ReplyWriter, offer: Offer, tool_format: ToolFormat
) -> Reading[None]:
    """Only the beginning decides, because the answer may quote a call."""
    openers = () if tool_format.answer_prefix else tool_format.openers
    if not openers or (yield from reader.next_of(openers)):
        yield from tool_format.read(reader, reply, offer.functions)
    else:
        yield from reader.copy_rest(reply.content)
