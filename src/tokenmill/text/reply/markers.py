"""Fixed text in a reply, which may have a tokenizer's added tokens in it."""

import re

_TOKEN_NAME = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


def pieces_of(marker: str) -> list[str]:
    """Each piece is the name of a token, if the tokenizer has it, or else plain text."""
    return [piece for piece in _TOKEN_NAME.split(marker) if piece]
