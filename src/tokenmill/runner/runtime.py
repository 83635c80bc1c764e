"""What the models of one process share: the cores and the memory.

The thread pool is native (csrc/runtime/runtime.h), and models take turns on it by step.
"""

import os
import threading
import weakref
from typing import NamedTuple

from tokenmill import _native
from tokenmill.exceptions import ModelLoadError
from tokenmill.runner import host
from tokenmill.runner.runner import NativeRunner


class MemoryBudget(NamedTuple):
    available: int  # What the system can still give this process.
    promised: int = 0  # The part of it that other models' caches will touch in time.


_runners: weakref.WeakSet[NativeRunner] = weakref.WeakSet()
_lock = threading.Lock()


def add_runner(runner: NativeRunner) -> None:
    """Its cache counts against the budget until it is closed or collected."""
    with _lock:
        _runners.add(runner)


def memory_budget() -> MemoryBudget:
    with _lock:
        promised = sum(runner.untouched_cache_bytes() for runner in _runners)
    return MemoryBudget(host.available_memory(), promised)


def choose_target() -> str:
    supported = _native.targets()
    target = os.environ.get("TOKENMILL_KERNELS") or supported[0]
    if target not in supported:
        raise ModelLoadError(
            f"TOKENMILL_KERNELS is {target!r}, but this CPU runs only {', '.join(supported)}."
        )
    return target


def _start_afresh() -> None:
    """A forked child cannot use its parent's models, and may have copied a held lock."""
    global _lock
    _lock = threading.Lock()
    _runners.clear()


os.register_at_fork(after_in_child=_start_afresh)
