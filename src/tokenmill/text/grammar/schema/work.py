"""Checks are limited by a count of work, never by time, so that load cannot change an answer."""

from dataclasses import dataclass

MAX_WORK = 2_000_000  # For one value. A unit is about one schema applied to one part of it.


@dataclass(slots=True)
class Work:
    """What a check may still spend. Once that is gone, every value counts as invalid."""

    left: int = MAX_WORK
    depth: int = 0  # How far down the value the check is.
