"""Log-probabilities as they are reported."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # From 1.
    decoded_token: str | None = None


class FlatLogprobs(Sequence[Any]):
    """Reads like a list of logprobs, but makes a position's dict only when it is read.

    Position p has the entries from `start_indices[p]` up to `end_indices[p]` of `token_ids`,
    `logprobs` and `ranks`. A position with no entries reads as None.
    """

    ENTRY_BYTES = 12
    POSITION_BYTES = 4

    __slots__ = ("_token_text", "end_indices", "logprobs", "ranks", "token_ids")

    def __init__(self, token_text: Callable[[int], str] | None = None) -> None:
        self.end_indices = array("I")
        self.token_ids = array("i")
        self.logprobs = array("f")  # The kernels compute them in float32, so no bit is lost.
        self.ranks = array("i")
        self._token_text = token_text

    @property
    def start_indices(self) -> Sequence[int]:
        return (array("I", [0]) + self.end_indices)[:-1]

    @property
    def decoded_tokens(self) -> list[str | None]:
        return list(self._texts(self.token_ids))

    def add_position(self, entries: Sequence[tuple[int, float, int]]) -> None:
        """Each entry is a token, its logprob and its rank."""
        if entries:
            token_ids, logprobs, ranks = zip(*entries, strict=True)
            self.token_ids.extend(token_ids)
            self.logprobs.extend(logprobs)
            self.ranks.extend(ranks)
        self.end_indices.append(len(self.token_ids))

    def copy(self) -> "FlatLogprobs":
        other = FlatLogprobs(self._token_text)
        other.end_indices, other.token_ids = self.end_indices[:], self.token_ids[:]
        other.logprobs, other.ranks = self.logprobs[:], self.ranks[:]
        return other

    def __len__(self) -> int:
        return len(self.end_indices)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        return self._read(chosen) if isinstance(chosen, int) else list(map(self._read, chosen))

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FlatLogprobs | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"FlatLogprobs({list(self)!r})"

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        """A pickle or a deep copy is a plain list, which does not bring the tokenizer along."""
        return list, (list(self),)

    def _read(self, position: int) -> dict[int, Logprob] | None:
        span = slice(self.end_indices[position - 1] if position else 0, self.end_indices[position])
        token_ids = self.token_ids[span]
        entries = map(Logprob, self.logprobs[span], self.ranks[span], self._texts(token_ids))
        return dict(zip(token_ids, entries, strict=True)) or None

    def _texts(self, token_ids: Sequence[int]) -> Iterable[str | None]:
        if self._token_text is None:
            return [None] * len(token_ids)
        return map(self._token_text, token_ids)


# One dict per position, by token id: the actual token first, then the most likely ones.
SampleLogprobs: TypeAlias = list[dict[int, Logprob]] | FlatLogprobs
# Likewise, but the first token of a prompt has no probability.
PromptLogprobs: TypeAlias = list[dict[int, Logprob] | None] | FlatLogprobs
