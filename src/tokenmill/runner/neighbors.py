"""What a model's pacer must know of the other models that take turns on the thread pool."""

import math
import os
import threading
import time
import weakref

_BUSY_SECONDS = 0.05  # A model with work begins its next step well within this time.

_all: "weakref.WeakSet[NativeNeighbors]" = weakref.WeakSet()
_lock = threading.Lock()


class NativeNeighbors:
    """Written by its own model's thread, and read by the others'."""

    def __init__(self) -> None:
        self.waited_seconds = 0.0
        self._step_seconds = 0.0
        self._asked = 0.0
        self._busy_until = 0.0
        with _lock:
            _all.add(self)

    def step_asked(self) -> None:
        self._asked, self._busy_until = time.monotonic(), math.inf

    def step_ended(self, waited_seconds: float) -> None:
        now = time.monotonic()
        self.waited_seconds = waited_seconds
        self._step_seconds = now - self._asked - waited_seconds
        self._busy_until = now + _BUSY_SECONDS

    def steps_of_others(self) -> list[float]:
        now = time.monotonic()
        with _lock:
            return [it._step_seconds for it in _all if it is not self and it._busy_until > now]


def _start_afresh() -> None:
    """A forked child has none of its parent's steps, and may have copied a held lock."""
    global _lock
    _lock = threading.Lock()
    _all.clear()


os.register_at_fork(after_in_child=_start_afresh)
