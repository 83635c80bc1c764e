"""Hermes, Qwen and SmolLM: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

import json
import re
from collections.abc import Container, Mapping
from typing import Any

from tokenmill.text.reply.parser import ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.tools.calls import ToolFormat, read_json_calls, read_marked_calls

START = "<tool_call>"
END = "</tool_call>"

_SURPLUS_BRACKETS = re.compile(r"[\s}\]]*")


def write_call(function: Mapping[str, Any]) -> str:
    call = {"name": function["name"], "arguments": function["arguments"]}
    return f"{START}\n{json.dumps(call, ensure_ascii=False)}\n{END}"


def _read(reader: Reader, reply: ReplyWriter, names: Container[str]) -> Reading[None]:
    return read_marked_calls(reader, reply, START, _read_block)


def _read_block(reader: Reader, reply: ReplyWriter) -> Reading[None]:
    yield from read_json_calls(reader, reply)
    yield from reader.read_run(_SURPLUS_BRACKETS)
    yield from reader.accept(END, even_if_cut=True)


HERMES = ToolFormat(signs=(START,), markers=(START, END), read=_read)
