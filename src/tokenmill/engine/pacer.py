"""Sizes the prefill part of a step from measured time, since streams and aborts wait for a step."""

from collections.abc import Iterable

from tokenmill.engine.step import Chunk

# Attention makes a row dearer the later it lies. Here it costs about as much as the weights do on
# a small model. On a large one that is an overestimate, which only makes steps shorter.
_DOUBLING_POSITION = 4096
_WORK_BEFORE_MEASURING = 64.0
_LEAST_ROWS = 16


def row_work(position: int) -> float:
    """The cost of a row, where one at position 0 costs 1."""
    return 1 + position / _DOUBLING_POSITION


def total_work(chunks: Iterable[Chunk]) -> float:
    return sum((chunk.end - chunk.start) * row_work(chunk.start) for chunk in chunks)


class Pacer:
    def __init__(self, busy_seconds: float, idle_seconds: float, free_rows: int) -> None:
        """A step aims at `busy_seconds` if any sequence decodes in it, else at `idle_seconds`."""
        self._busy_seconds = busy_seconds
        self._idle_seconds = idle_seconds
        self._least_rows = max(free_rows, _LEAST_ROWS)  # A smaller step would not be quicker.
        self._seconds_per_work: float | None = None

    def least_rows(self, num_decoding: int) -> int:
        """What prefill gets even if the step overruns, so that a crowd cannot starve a newcomer."""
        return max(self._least_rows, num_decoding // 2)

    def prefill_work(self, decoding: list[Chunk]) -> float:
        """The work that may be added to these chunks."""
        if not self._seconds_per_work:
            return _WORK_BEFORE_MEASURING
        seconds = self._busy_seconds if decoding else self._idle_seconds
        return seconds / self._seconds_per_work - total_work(decoding)

    def measure(self, chunks: list[Chunk], seconds: float) -> None:
        """Learns from a step with prefill: at once if it was slow, by halves if it was quick."""
        work = total_work(chunks)
        if work < self._least_rows:
            return  # It was bound by reading the weights, and says nothing about rows.
        rate = max(seconds, 1e-9) / work
        self._seconds_per_work = max(rate, (rate + (self._seconds_per_work or rate)) / 2)
