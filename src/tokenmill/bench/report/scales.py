"""Maps values to positions on a chart, and chooses round ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

_LOG_FROM_RATIO = 20  # Values further apart than this would crowd one end of a linear axis.
_MOST_STEPS = 7
_SMALLEST = 0.01


@dataclass(frozen=True)
class Scale:
    ticks: Sequence[float]  # The first and the last are the ends of the axis.
    start: float  # Positions, in the units of the drawing.
    end: float
    logarithmic: bool = False

    @classmethod
    def linear(cls, highest: float, start: float, end: float) -> Self:
        highest = max(highest, _SMALLEST)
        power = 10 ** math.floor(math.log10(highest / _MOST_STEPS))
        step = next(m * power for m in (1, 2, 5, 10, 20) if highest / (m * power) <= _MOST_STEPS)
        return cls([step * i for i in range(math.ceil(highest / step) + 1)], start, end)

    @classmethod
    def fitting(cls, values: Sequence[float], start: float, end: float) -> Self:
        """Logarithmic if the values are far apart, and from zero if not."""
        lowest, highest = max(min(values), _SMALLEST), max(values)
        if highest <= lowest * _LOG_FROM_RATIO:
            return cls.linear(highest, start, end)
        powers = range(math.floor(math.log10(lowest)), math.ceil(math.log10(highest)) + 1)
        multiples = (1, 3) if len(powers) <= 5 else (1,)
        ticks = [multiple * 10.0**power for power in powers for multiple in multiples]
        first = max((tick for tick in ticks if tick <= lowest), default=ticks[0])
        last = min((tick for tick in ticks if tick >= highest), default=ticks[-1])
        return cls([tick for tick in ticks if first <= tick <= last], start, end, logarithmic=True)

    def __call__(self, value: float) -> float:
        """A value beyond the axis is put at its end."""
        low, high = self.ticks[0], self.ticks[-1]
        value = min(max(value, low), high)
        if self.logarithmic:
            share = math.log(value / low) / math.log(high / low)
        else:
            share = (value - low) / (high - low)
        return round(self.start + share * (self.end - self.start), 1)
