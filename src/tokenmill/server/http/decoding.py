"""Bytes of JSON to a wire struct, with errors that name the field at fault."""

import json
import re
from typing import TypeVar

import msgspec
import numpy as np

from tokenmill.server.errors import SchemaError
from tokenmill.server.limits import (
    MAX_BODY_TOKEN_IDS,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
)

T = TypeVar("T")

_SMALL_BYTES = 16 * 1024
_FEW_VALUES = 2048
_VALUE_BYTES = 64
_CONTAINER_BYTES = 200
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_PATH = re.compile(r"`\$\.?([^`]*)`$")
_MISSING = re.compile(r"missing required field `(\w+)`")
_UNKNOWN_TYPE = re.compile(r"Invalid (?:enum )?value (.*) - at `\$\.([^`]*)\.type`", re.DOTALL)
_OFFSET = re.compile(r"\(byte (\d+)\)$")
_KEY_AT_END = re.compile(rb'"(\w{1,64})$')


class _TokenIds(msgspec.Struct):
    """The fields that may hold millions of token ids, left undecoded."""

    prompt: msgspec.Raw = msgspec.Raw()
    tokens: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()


def decode(body: bytes, wire_type: type[T]) -> T:
    """A byte order mark and UTF-16 are read, as editors write them.

    A type with `check_others` is shown all the fields, so that it can refuse those that it lacks.
    As in vLLM, a number or a boolean may come in quotes, and an integer may be written as 20.0.
    """
    return decode_and_measure(body, wire_type)[0]


def decode_and_measure(body: bytes, wire_type: type[T]) -> tuple[T, int]:
    """Also about how much memory the struct takes, apart from its prompts' token ids."""
    body = _as_utf8(body)
    try:
        num_bytes = _measure(body)
        wire = msgspec.json.decode(body, type=wire_type, strict=False)
        if check_others := getattr(wire_type, "check_others", None):
            check_others(msgspec.json.decode(body, type=dict[str, msgspec.Raw]))
        return wire, num_bytes
    except msgspec.ValidationError as error:
        raise SchemaError(_reworded(str(error)), _invalid_field(str(error))) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        field = _field_before(body, str(error))
        where = f" after the key `{field}`" if field else ""
        raise SchemaError(f"The body is not valid JSON{where}: {error}", field) from None


def _as_utf8(body: bytes) -> bytes:
    encoding = json.detect_encoding(body)
    try:
        return body if encoding == "utf-8" else body.decode(encoding).encode()
    except UnicodeError:
        raise SchemaError(f"The body is not valid JSON: it is broken {encoding}.") from None


def _measure(body: bytes) -> int:
    """The memory that its values will take. It refuses a body that could overflow or stall."""
    # One wide character makes Python store its whole string in four bytes for each.
    width = 1 if body.isascii() and b"\\u" not in body else 4
    if len(body) <= _SMALL_BYTES:
        num_containers = body.count(b"[") + body.count(b"{")
        if num_containers <= MAX_JSON_DEPTH:
            num_values = body.count(b",") + body.count(b":")
            return len(body) * width + num_values * _VALUE_BYTES + num_containers * _CONTAINER_BYTES
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    structure = marks[~(is_quote | np.logical_xor.accumulate(is_quote))].tobytes()
    brackets = np.frombuffer(structure.translate(None, b",:"), np.uint8)
    if len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise SchemaError(f"The body has more than {MAX_JSON_CONTAINERS} arrays and objects.")
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.where(opens, 1, -1).cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise SchemaError(f"The body is nested more than {MAX_JSON_DEPTH} levels deep.")
    num_values = len(structure) - len(brackets)  # A comma or a colon comes before nearly each.
    may_have_ids = num_values > _FEW_VALUES and structure.startswith(b"{")
    num_ids, id_bytes = _count_token_ids(body) if may_have_ids else (0, 0)
    if (num_values := max(0, num_values - num_ids)) > MAX_JSON_VALUES:
        raise SchemaError(f"The body has more than {MAX_JSON_VALUES} keys and values.")
    text_bytes = (len(body) - id_bytes) * width
    return text_bytes + num_values * _VALUE_BYTES + len(brackets) // 2 * _CONTAINER_BYTES


def _count_token_ids(body: bytes) -> tuple[int, int]:
    """Their number, and the length of their text."""
    fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_TokenIds))
    texts = {name: bytes(raw) for name, raw in fields.items() if len(raw)}
    counts = {name: text.count(b",") + 1 for name, text in texts.items() if b'"' not in text}
    count = sum(counts.values())
    if count > MAX_BODY_TOKEN_IDS:
        message = f"The body has {count} token ids; the limit is {MAX_BODY_TOKEN_IDS}."
        raise SchemaError(message, max(counts, key=counts.__getitem__))
    return count, sum(len(texts[name]) for name in counts)


def _reworded(message: str) -> str:
    """An unknown `type` is mostly a feature of the original API, such as images or web search."""
    unknown = _UNKNOWN_TYPE.fullmatch(message)
    return f"{unknown[2]}.type: {unknown[1]} is not supported." if unknown else message


def _invalid_field(message: str) -> str | None:
    found = (_PATH.search(message), _MISSING.search(message))
    return ".".join(match[1].removesuffix("[...]") for match in found if match) or None


def _field_before(body: bytes, message: str) -> str | None:
    """The last key before a syntax error, such as a NaN or half a surrogate pair."""
    offset = _OFFSET.search(message)
    end = body.rfind(b'":', 0, int(offset[1]) if offset else len(body))
    key = _KEY_AT_END.search(body, max(end - 65, 0), max(end, 0))
    return key[1].decode() if key else None
