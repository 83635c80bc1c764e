"""The special tokens that a tokenizer puts around one text or a pair, and the room they leave."""

from dataclasses import dataclass

import tokenizers


@dataclass(frozen=True, slots=True)
class Frame:
    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()  # Only in the frame of a pair.
    after: tuple[int, ...] = ()
    # How many tokens of `between` have type 0 before the rest has type 1. None if all have type 0.
    type_change: int | None = None

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, *, pair: bool) -> "Frame":
        sample = backend.encode("a", "a" if pair else None)
        own = [index for index, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        num_first = len(backend.encode("a", add_special_tokens=False).ids)
        middle = own[0] + num_first
        between = sample.ids[middle : own[num_first]] if len(own) > num_first else []
        change = sample.type_ids.index(1) - middle if pair and 1 in sample.type_ids else None
        before, after = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
        return cls(tuple(before), tuple(between), tuple(after), change)

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def shares_of_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps when the longer one loses first, as in transformers."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
