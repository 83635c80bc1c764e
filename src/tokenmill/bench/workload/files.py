"""The `sharegpt` and `custom` data sets: prompts from a user's file."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from tokenmill.bench.workload.samples import Sample
from tokenmill.exceptions import TokenmillError
from tokenmill.text.dialect import Dialect
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils.json_rows import JsonRow, read_rows

_SHAREGPT_MIN_LEN = 4
_SHAREGPT_MAX_PROMPT_LEN = 1024
_SHAREGPT_MAX_TOTAL_LEN = 2048


class _Turn(msgspec.Struct):
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn] | None = None


class _Prompt(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]


class _OutputLength(msgspec.Struct):
    output_tokens: Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class ShareGPTDataset:
    path: Path
    output_len: int | None = None  # None takes the length of the recorded answer.
    shuffle: bool = True

    def samples(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> Iterator[Sample]:
        dialogues = [(row, row.to(_Conversation).conversations) for row in read_rows(self.path)]
        if self.shuffle:
            rng.shuffle(dialogues)
        candidates = (
            self._sample(tokenizer, _text(row, turns[0].value), _text(row, turns[1].value))
            for row, turns in dialogues
            if turns and len(turns) >= 2
        )
        usable = filter(self._is_usable, candidates)
        first = next(usable, None)
        if first is None:
            raise TokenmillError(
                f"{self.path} has no usable row among its {len(dialogues)}: a row needs "
                f'"conversations" of two turns with at least {_SHAREGPT_MIN_LEN} tokens each, at '
                f"most {_SHAREGPT_MAX_PROMPT_LEN} in the first and {_SHAREGPT_MAX_TOTAL_LEN} in all"
            )
        yield first
        yield from islice(usable, count - 1)

    def _sample(self, tokenizer: Tokenizer, prompt: str, answer: str) -> Sample:
        output_len = self.output_len or len(tokenizer.encode(answer))
        return Sample(prompt, len(tokenizer.encode(prompt)), output_len)

    def _is_usable(self, sample: Sample) -> bool:
        return (
            _SHAREGPT_MIN_LEN <= sample.prompt_len <= _SHAREGPT_MAX_PROMPT_LEN
            and (self.output_len is not None or sample.output_len >= _SHAREGPT_MIN_LEN)
            and sample.prompt_len + sample.output_len <= _SHAREGPT_MAX_TOTAL_LEN
        )


@dataclass(frozen=True)
class CustomDataset:
    path: Path
    output_len: int | None  # None reads each row's `output_tokens`.
    apply_chat_template: bool = True
    shuffle: bool = True

    def samples(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> Iterator[Sample]:
        # Every row is checked, so that a bad one does not come and go with the seed.
        entries = [self._entry(row) for row in read_rows(self.path)]
        if self.apply_chat_template and tokenizer.chat_template is None:
            raise TokenmillError("the tokenizer has no chat template; add --skip-chat-template")
        if self.shuffle:
            rng.shuffle(entries)
        for prompt, output_len in entries[:count]:
            if self.apply_chat_template:
                turn = Dialect(tokenizer).prepare([{"role": "user", "content": prompt}])
                prompt = str(turn.prompt)  # It is sent as a raw prompt.
            yield Sample(prompt, len(tokenizer.encode(prompt)), output_len)

    def _entry(self, row: JsonRow) -> tuple[str, int]:
        prompt = _text(row, row.to(_Prompt).prompt)
        return prompt, self.output_len or row.to(_OutputLength).output_tokens


def _text(row: JsonRow, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"the text has half a character, {text[error.start]!a}") from None
    return text
