"""The `random` and `prefix_repetition` data sets: text made of random tokens."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenmill.bench.workload.samples import Sample
from tokenmill.exceptions import TokenmillError
from tokenmill.text.tokenizer.tokenizer import Tokenizer

_FITTING_ROUNDS = 10


@dataclass(frozen=True)
class RandomDataset:
    input_len: int  # With the tokenizer's special tokens, without the prefix.
    output_len: int
    prefix_len: int = 0
    range_ratio: float = 0.0

    def samples(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> Iterator[Sample]:
        writer = _RandomWriter(tokenizer, rng)
        prefix = writer.extend([], self.prefix_len)
        num_special = len(tokenizer.encode(""))
        for _ in range(count):
            own_len = max(1, self._vary(self.input_len, rng) - num_special)
            yield writer.sample(prefix, own_len, self._vary(self.output_len, rng))

    def _vary(self, length: int, rng: random.Random) -> int:
        spread = math.floor(length * self.range_ratio)
        return rng.randint(length - spread, length + spread)


@dataclass(frozen=True)
class PrefixRepetitionDataset:
    prefix_len: int
    suffix_len: int
    num_prefixes: int
    output_len: int
    shuffle: bool = True

    def samples(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> Iterator[Sample]:
        if count < self.num_prefixes:
            raise TokenmillError(
                f"{count} prompts are too few for {self.num_prefixes} prefixes; "
                "lower --prefix-repetition-num-prefixes"
            )
        writer = _RandomWriter(tokenizer, rng)
        prefixes = [writer.extend([], self.prefix_len) for _ in range(self.num_prefixes)]
        order = [prefix for prefix in prefixes for _ in range(count // self.num_prefixes)]
        if self.shuffle:
            rng.shuffle(order)
        for prefix in order:
            yield writer.sample(prefix, self.suffix_len, self.output_len)


class _RandomWriter:
    """Writes random text that a server will read back as a chosen number of tokens."""

    def __init__(self, tokenizer: Tokenizer, rng: random.Random) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        special = {*tokenizer.all_special_ids, *tokenizer.added_tokens}
        self._vocabulary = [
            token_id
            for token_id in range(len(tokenizer))
            if token_id not in special and _is_whole_text(tokenizer.token_bytes(token_id))
        ]

    def sample(self, prefix: Sequence[int], own_len: int, output_len: int) -> Sample:
        prompt = self._tokenizer.decode(self.extend(prefix, own_len))
        return Sample(prompt, len(self._tokenizer.encode(prompt)), output_len)

    def extend(self, prefix: Sequence[int], count: int) -> list[int]:
        """`prefix` and `count` more tokens.

        Neighbours merge or split when their text is encoded again, so the end is refitted until
        the length holds.
        """
        length = len(prefix) + count
        token_ids = list(prefix)
        for _ in range(_FITTING_ROUNDS):
            token_ids += self._rng.choices(self._vocabulary, k=max(0, length - len(token_ids)))
            text = self._tokenizer.decode(token_ids[:length])
            token_ids = self._tokenizer.encode(text, add_special_tokens=False)
            if len(token_ids) == length:
                break
        return token_ids


def _is_whole_text(token: bytes) -> bool:
    """A token that holds part of a character would be sent as U+FFFD, and read back as others."""
    try:
        return bool(token.decode())
    except UnicodeDecodeError:
        return False
