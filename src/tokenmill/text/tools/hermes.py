"""Hermes, Qwen, SmolLM and Granite 4: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

import re

from tokenmill.text.chat.as_text import CALL_END, CALL_START
from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import GAP, CallGrammar
from tokenmill.text.tools.calls import ToolFormat, read_json_calls

_SURPLUS_BRACKETS = re.compile(r"[\s}\]]*")


def read_block(reader: Reader, reply: ReplyWriter, end: str = CALL_END) -> Reading[None]:
    """Calls, and the tag that ends them."""
    yield from read_json_calls(reader, reply)
    yield from reader.read_run(_SURPLUS_BRACKETS)
    yield from reader.accept(end, even_if_cut=True)


def _grammar(grammar: CallGrammar) -> str:
    start, end = grammar.opener(CALL_START), grammar.marker(CALL_END)
    return grammar.one_or_more(f"{start} {GAP} {grammar.json_call()} {GAP} {end} {GAP}")


HERMES = ToolFormat(
    signs=(CALL_START,),
    openers={CALL_START: read_block},
    inner_markers=(CALL_END,),
    grammar=_grammar,
)
