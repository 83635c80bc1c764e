"""A tokenizer's tokens, indexed by llguidance for computing masks."""

import llguidance

from tokenmill.exceptions import UnsupportedError
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils.unicode import excerpt


class _TokenList:
    """What `llguidance.TokenizerWrapper` reads.

    Given tokenizer.json instead, llguidance would take every added token in angle brackets for a
    special one, and mask it in all text. Gemma's `<b>` and `<td>` are such tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, width: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_ids[0]
        self.tokens = [b""] * width
        for name, token_id in tokenizer.get_vocab().items():
            self.tokens[token_id] = tokenizer.naming.to_bytes(name)
        special = special_tokens(tokenizer, eos_token_ids)
        self.special_token_ids = list(special)
        for token_id, name in special.items():
            self.tokens[token_id] = name.encode()

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def special_tokens(tokenizer: Tokenizer, eos_token_ids: list[int]) -> dict[int, str]:
    """Those that a grammar matches only where it names them."""
    ids = tokenizer.skipped_ids | (tokenizer.added_tokens.keys() & eos_token_ids)
    return {token_id: tokenizer.added_tokens[token_id] for token_id in sorted(ids)}


def index_tokens(
    tokenizer: Tokenizer, width: int, eos_token_ids: list[int]
) -> tuple[llguidance.LLTokenizer, list[bytes]]:
    """The index, and each token's text.

    `width` is the number of tokens in a mask. Those that the tokenizer lacks never fit.
    """
    if not eos_token_ids:
        raise UnsupportedError(
            "Structured output needs a model with an end-of-sequence token.",
            parameter="structured_outputs",
        )
    listed = _TokenList(tokenizer, width, eos_token_ids)
    texts = list(listed.tokens)
    tokens = llguidance.TokenizerWrapper(listed)
    try:
        return llguidance.LLTokenizer(tokens, eos_token=eos_token_ids), texts
    except ValueError as error:
        raise UnsupportedError(
            f"Structured output cannot use this model's tokenizer: {excerpt(error)}",
            parameter="structured_outputs",
        ) from error
