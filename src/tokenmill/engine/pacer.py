"""Sizes the prefill part of a step from measured time, since streams and aborts wait for a step.

Attention makes a row dearer the later it lies, by an amount that depends on the model. So the
forecast is an upper bound, from the latest measurement: an earlier row costs what was
measured, and a later one grows in cost as it would on the smallest models.
"""

from tokenmill.engine.step import Chunk

_DOUBLING_POSITION = 2048  # Where attention costs as much as the weights, on a small model.
_LEAST_ROWS = 16


class Pacer:
    def __init__(self, busy_seconds: float, idle_seconds: float, free_rows: int) -> None:
        """A step aims at `busy_seconds` if any sequence decodes in it, else at `idle_seconds`."""
        self._busy_seconds = busy_seconds
        self._idle_seconds = idle_seconds
        self._least_rows = max(free_rows, _LEAST_ROWS)  # A smaller step would be little quicker.
        self._row_seconds = 1 / 64  # A slow guess, until there is a measurement.
        self._position = 0.0  # The mean of the rows that were measured.

    def least_rows(self, num_decoding: int) -> int:
        """What prefill gets even if the step overruns, so that a crowd cannot starve a newcomer."""
        return max(self._least_rows, num_decoding // 2)

    def prefill_seconds(self, decoding: list[Chunk]) -> float:
        """The time that is left for prompts in a step with these chunks."""
        if not decoding:
            return self._idle_seconds
        return self._busy_seconds - sum(self.seconds(chunk.start, 1) for chunk in decoding)

    def seconds(self, start: int, num_rows: float) -> float:
        middle = start + num_rows / 2
        growth = (_DOUBLING_POSITION + middle) / (_DOUBLING_POSITION + self._position)
        return num_rows * self._row_seconds * max(growth, 1)

    def rows_within(self, start: int, seconds: float) -> int:
        at_most = max(seconds / self.seconds(start, 1), 1)
        return int(at_most * seconds / self.seconds(start, at_most))

    def measure(self, chunks: list[Chunk], seconds: float) -> None:
        """Learns from a step with prefill, unless it was so small that the weights set its time."""
        num_rows = sum(chunk.end - chunk.start for chunk in chunks)
        if num_rows >= self._least_rows and seconds > 0:
            self._row_seconds = seconds / num_rows
            self._position = sum(chunk.end**2 - chunk.start**2 for chunk in chunks) / 2 / num_rows
