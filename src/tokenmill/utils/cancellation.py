"""Lets slow work on a worker thread end soon after its caller has left."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

_abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "abandoned", default=None
)


class Cancelled(BaseException):
    """Nobody waits for this work any more. No `except Exception` mistakes it for bad input."""


@contextlib.contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Inside the block, `check_cancelled` raises once `event` is set."""
    token = _abandoned.set(event)
    try:
        yield
    finally:
        _abandoned.reset(token)


def check_cancelled() -> None:
    """Long loops call this. Outside `cancelled_by` it does nothing."""
    event = _abandoned.get()
    if event is not None and event.is_set():
        raise Cancelled
