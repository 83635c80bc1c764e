"""When each request is due, in seconds from the start of the run."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Ramp:
    """A request rate that moves from the first request to the last."""

    strategy: Literal["linear", "exponential"]
    start_rps: float
    end_rps: float


def arrival_times(count: int, rate: float | Ramp, burstiness: float, seed: int) -> list[float]:
    """Gamma-distributed gaps: Poisson arrivals at burstiness 1, evenly spaced ones at infinity."""
    if math.isinf(burstiness):
        gaps = np.ones(count)
    else:
        gaps = np.random.default_rng(seed).gamma(burstiness, 1 / burstiness, count)
    if isinstance(rate, Ramp):
        spread = np.linspace if rate.strategy == "linear" else np.geomspace
        gaps /= spread(rate.start_rps, rate.end_rps, count)
    elif gaps.any():  # An extreme burstiness can round every gap to zero.
        gaps *= count / rate / gaps.sum()  # So that the offered rate does not vary with the seed.
    return [float(time) for time in np.cumsum(gaps)]
