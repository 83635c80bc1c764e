"""A time by which the process has ended, whatever its threads are stuck in.

It is the kernel's alarm with a handler in C, so it needs no thread, no memory and not the GIL.
"""

import ctypes
import faulthandler
import math
import signal
import time

_LONGEST_SECONDS = 10**8

_end = math.inf  # Monotonic.


def install() -> None:
    """The alarm then prints every thread's stack, and exits with its own number, 14."""
    libc = ctypes.CDLL(None)
    # The signal's default action would not end a container's first process.
    libc.signal(signal.SIGALRM, ctypes.cast(libc._exit, ctypes.c_void_p))
    faulthandler.register(signal.SIGALRM, file=2, chain=True)


def exit_within(seconds: float) -> None:
    """Any thread may call it. An earlier deadline stands."""
    global _end
    _end = min(_end, time.monotonic() + min(seconds, _LONGEST_SECONDS))
    signal.setitimer(signal.ITIMER_REAL, max(_end - time.monotonic(), 1e-6))
