"""Tools with `tool_choice: "auto"` beside a response format: the reply is calls or the answer."""

import json
from collections.abc import Mapping

from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.calls import ToolFormat
from tokenmill.text.tools.offer import Offer


def calls_grammar(offer: Offer, tool_format: ToolFormat, added_ids: Mapping[str, int]) -> str:
    """Calls in the model's own format, as Lark. As always with "auto", arguments are unchecked."""
    properties = {
        "name": {"enum": list(offer.functions)},
        tool_format.arguments_key: {"type": "object"},
    }
    call = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
        "x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,40}"},
    }
    markers = [
        f"<[{added_ids[marker]}]>" if marker in added_ids else json.dumps(marker)
        for marker in tool_format.markers
    ]
    rules = [
        f"start: {tool_format.grammar.format(*markers)}",
        'calls: "[" call ("," GAP? call)* "]"',
        f"call: %json {json.dumps(call)}",
        f"name: NAME\nNAME: {' | '.join(map(json.dumps, offer.functions))}",
        f"arguments: %json {json.dumps({'type': 'object', 'x-guidance': call['x-guidance']})}",
        r"GAP: /[ \n]/",
    ]
    return "\n".join(rules)


def read_calls_or_answer(
    reader: Reader, reply: ReplyWriter, offer: Offer, tool_format: ToolFormat
) -> Reading[None]:
    """Only the beginning decides, because the answer may quote a call."""
    if not tool_format.openers or (yield from reader.next_of(tool_format.openers)):
        yield from tool_format.read(reader, reply, offer.functions)
    else:
        yield from reader.copy_rest(reply.content)
