"""Log-probabilities as they are reported."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # From 1.
    decoded_token: str | None = None


# One dict per position, by token id: the actual token first, then the most likely ones.
SampleLogprobs: TypeAlias = list[dict[int, Logprob]]
# Likewise, but the first token of a prompt has no probability.
PromptLogprobs: TypeAlias = list[dict[int, Logprob] | None]
