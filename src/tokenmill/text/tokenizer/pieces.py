"""The bytes that each token stands for. All decoding is a join of these."""

import codecs
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.exceptions import ModelLoadError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACE_EACH_BYTE = "tokenmill.replace_each_byte"
_JOINED = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


def _replace_each_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\ufffd" * (error.end - error.start), error.end


codecs.register_error(_REPLACE_EACH_BYTE, _replace_each_byte)


def _byte_level_alphabet() -> dict[int, int]:
    """For `str.translate`: each letter to its byte, and any other Latin-1 character out of range.

    Visible Latin-1 characters stand for themselves; the other bytes count up from U+0100.
    """
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    return (
        {byte: byte for byte in range(256)}
        | dict.fromkeys(hidden, 0xFFFD)
        | dict(enumerate(hidden, 256))
    )


_BYTE_OF_LETTER = _byte_level_alphabet()


@dataclass(frozen=True, slots=True)
class TokenNaming:
    """How a vocabulary writes bytes as token names."""

    byte_level: bool = False  # GPT-2's alphabet, one letter per byte.
    space: str = " "  # SentencePiece writes a space as U+2581.
    byte_fallback: bool = False  # <0x0A> is one byte.
    separator: str = ""  # Comes before every token.
    strips_first_space: bool = False  # The encoder put a space before the text.
    continuation: str | None = None  # WordPiece marks a token that has no separator before it.
    joins_punctuation: bool = False  # Nor has a full stop, a comma and the like.

    @classmethod
    def of_decoder(cls, decoder: Mapping[str, Any] | None) -> "TokenNaming":
        """Reads the `decoder` entry of tokenizer.json."""
        if decoder is None:
            return cls(separator=" ", strips_first_space=True)
        traits: dict[str, Any] = {}
        for step in decoder.get("decoders", [decoder]):
            match step:
                case {"type": "ByteLevel"}:
                    traits["byte_level"] = True
                case {"type": "Replace", "pattern": {"String": space}, "content": " "}:
                    traits["space"] = space
                case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
                    traits.update(space=space, strips_first_space=scheme != "never")
                case {"type": "ByteFallback"}:
                    traits["byte_fallback"] = True
                case {"type": "Strip", "content": " ", "start": 1, "stop": 0}:
                    traits["strips_first_space"] = True
                case {"type": "WordPiece", "prefix": prefix, "cleanup": cleanup}:
                    traits.update(separator=" ", strips_first_space=True)
                    traits.update(continuation=prefix, joins_punctuation=cleanup)
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise ModelLoadError(
                        f"The tokenizer's {step['type']} decoder is not supported; "
                        "byte-level, SentencePiece-style and WordPiece tokenizers are."
                    )
        return cls(**traits)

    @property
    def errors(self) -> str:
        """The codec error handler that gives as many U+FFFD as transformers does."""
        return _REPLACE_EACH_BYTE if self.byte_fallback else "replace"

    def to_bytes(self, name: str) -> bytes:
        if self.byte_level:
            try:
                return name.translate(_BYTE_OF_LETTER).encode("latin-1")
            except UnicodeEncodeError:
                pass  # An added token is plain text, and need not keep to the alphabet.
        if self.byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if self.continuation and name.startswith(self.continuation):
            return name.removeprefix(self.continuation).encode()
        if self.joins_punctuation and name.startswith(_JOINED):
            return name.encode()
        return (self.separator + name.replace(self.space, " ")).encode()


class Pieces(dict[int, bytes]):
    """Token id to bytes, filled on first use because a whole table would slow the launch."""

    def __init__(self, naming: TokenNaming, name_of: Callable[[int], str | None]) -> None:
        self._naming = naming
        self._name_of = name_of

    def __missing__(self, token_id: int) -> bytes:
        name = self._name_of(token_id)
        if name is None:  # Models often have more rows than their tokenizer has tokens.
            return b""
        piece = self[token_id] = self._naming.to_bytes(name)
        return piece
