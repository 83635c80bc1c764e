"""Tools with `tool_choice: "auto"` beside a response format: the reply is calls or the answer."""

from collections.abc import Mapping

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible
from tokenmill.text.tools.calls import ToolFormat
from tokenmill.text.tools.offer import Offer


def calls_grammar(offer: Offer, tool_format: ToolFormat, added_ids: Mapping[str, int]) -> str:
    """Calls in the model's own format, as Lark. As always with "auto", arguments are unchecked."""
    grammar = CallGrammar(dict.fromkeys(offer.functions), added_ids, parallel=True)
    try:
        return grammar.finish(tool_format.grammar(grammar))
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
