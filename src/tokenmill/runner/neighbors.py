"""What a model's pacer must know of the other models that take turns on the thread pool."""

import math
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
_BUSY_SECONDS = 0.05  # A model with work begins its next step well within this time.


class NativeNeighbors:
    """Written by its own model's thread, and read by the others'."""

    def __init__(self, of_all_models: Callable[[], Iterable["NativeNeighbors"]]) -> None:
        self._of_all_models = of_all_models
        self.waited_seconds = 0.0
        self._step_seconds = 0.0
        self._asked = 0.0
        self._busy_until = 0.0

    def step(self, run: Callable[[], _Result], waited_seconds: Callable[[], float]) -> _Result:
        """The model counts as busy while `run` does, however it ends."""
        try:
            self.step_asked()
            return run()
        finally:
            self.step_ended(waited_seconds())

    def step_asked(self) -> None:
        self._asked, self._busy_until = time.monotonic(), math.inf

    def step_ended(self, waited_seconds: float) -> None:
        now = time.monotonic()
        self.waited_seconds = waited_seconds
        self._step_seconds = now - self._asked - waited_seconds
        self._busy_until = now + _BUSY_SECONDS

    def steps_of_others(self) -> list[float]:
        now, others = time.monotonic(), (it for it in self._of_all_models() if it is not self)
        return [it._step_seconds for it in others if it._busy_until > now]
