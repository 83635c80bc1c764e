"""Fixed text in a reply, which may have a tokenizer's added tokens in it."""

import json
import re
from collections.abc import Mapping

_TOKEN_NAME = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


def pieces_of(marker: str) -> list[str]:
    """Each piece is the name of a token, if the tokenizer has it, or else plain text."""
    return [piece for piece in _TOKEN_NAME.split(marker) if piece]


def as_lark(marker: str, added_ids: Mapping[str, int]) -> str:
    return " ".join(
        f"<[{added_ids[piece]}]>" if piece in added_ids else json.dumps(piece)
        for piece in pieces_of(marker)
    )
