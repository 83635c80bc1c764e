"""Llama 3.1 to 3.3: {"name": ..., "parameters": {...}}, or several with `;`, among any text."""

import json
import re

from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.call_grammar import GAP, CallGrammar
from tokenmill.text.tools.calls import ToolFormat, read_json_call
from tokenmill.text.tools.enforced import blaming

_PYTHON_TAG = "<|python_tag|>"  # Optional, so it does no harm that it is usually skipped.
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


def _read(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    """Nothing marks a call, so only an offered name tells it from an answer in JSON."""
    while True:
        reader.record()
        yield from reader.read_space()
        yield from reader.accept(_PYTHON_TAG)
        is_call = yield from read_json_call(reader, reply, reply.functions)
        text = reader.stop_recording()
        if is_call:
            yield from reader.read_run(_BETWEEN_CALLS)
            continue
        reply.content(text)
        if '"' in text and not text.endswith("}"):  # What an answer in JSON holds is no call.
            yield from reader.copy_rest_of_json(reply.content)
        if not (yield from reader.copy_up_to((_PYTHON_TAG, "{"), reply.content)):
            return


def _grammar(grammar: CallGrammar) -> str:
    return grammar.one_or_more(grammar.json_call("parameters"), f'";" {GAP}')


def _free_grammar(grammar: CallGrammar) -> str:
    """Text turns into a call only once it has named a strict tool."""
    calls = []
    for name, arguments in grammar.functions.items():
        if arguments is not None:
            head = f'{{"name": {json.dumps(name)}, "parameters":'
            space = {f'{grammar.text_up_to(head)} " "': '"parameters": '}
            with blaming(name):
                calls.append(f'{grammar.json_after(space, arguments)} "}}"')
    return grammar.among_text(" | ".join(calls))


LLAMA3_JSON = ToolFormat(
    signs=("<|start_header_id|>", '"parameters"'),
    read_reply=_read,
    grammar=_grammar,
    free_grammar=_free_grammar,
)
