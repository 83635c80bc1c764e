"""The one reader for text files that people supply, however their editor saved them."""

import codecs
import io
import os
from collections.abc import Iterator
from typing import Any, cast

from tokenmill.exceptions import TokenmillError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

UNDECODABLE = "\udcff"  # Half a surrogate pair, which no valid text decodes to.
_MARK_UNDECODABLE = "tokenmill.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, cast(Any, error).end))


class TextFileError(TokenmillError, ValueError):
    """A file cannot be read as text. The message names the file and the cause."""


def read_text(path: str | os.PathLike[str], max_bytes: int | None = None) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and "\\n" line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise _unreadable(path, error) from error
    if max_bytes is not None and len(data) > max_bytes:
        raise TextFileError(f"{path} is larger than the limit of {max_bytes:,} bytes.")

    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unify_line_ends(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise TextFileError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from error
    return _unify_line_ends(text.lstrip("\ufeff"))


def read_pieces(path: str | os.PathLike[str], num_characters: int) -> Iterator[str]:
    """Like `read_text`, a piece at a time, for a file that may be large or a pipe.

    Bytes that are not text read as UNDECODABLE, so that the rest of the file is still of use.
    """
    try:
        with open(path, "rb") as file:
            text = io.TextIOWrapper(file, _detect_encoding(file.peek(4)), _MARK_UNDECODABLE)
            with text:
                yield text.read(num_characters).lstrip("\ufeff")
                yield from iter(lambda: text.read(num_characters), "")
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: str | os.PathLike[str], error: OSError) -> TextFileError:
    return TextFileError(f"Cannot read {path}: {error.strerror}.")


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _ENCODINGS_BY_MARK.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte beside a first character that is ASCII.
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def _unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
