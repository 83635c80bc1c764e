"""What `LLM.beam_search` returns."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.logprobs import Logprob


@dataclass(slots=True)
class BeamSearchSequence:
    tokens: list[int]  # The prompt's, and then the generated ones.
    logprobs: list[dict[int, Logprob]]  # The candidates for each generated token.
    cum_logprob: float = 0.0
    text: str | None = None  # All of `tokens`, special ones included.
    finish_reason: Literal["stop", "length"] | None = None
    stop_reason: int | None = None  # An EOS other than the tokenizer's.


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # Best first.
