"""Threads for a request's work outside the engine: rendering, tokenising, compiling, serializing.

Every task is counted until it has really stopped, and is abandoned when its caller is cancelled.
The standard ThreadPoolExecutor does neither, and the interpreter waits for its threads at exit.
"""

import asyncio
import contextlib
import enum
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from tokenmill.api.failures import report_failure
from tokenmill.utils.cancellation import Cancelled, cancelled_by

_Result = TypeVar("_Result")

BULK_SIZE = 128 * 1024  # Bytes, characters or ids in one call.
_IDLE_SECONDS = 10.0  # A thread ends after this long without work.


class Lane(enum.Enum):
    """Each kind of work has threads of its own, so that a slow kind holds up no other."""

    PLAIN = enum.auto()
    BULK = enum.auto()
    GRAMMAR = enum.auto()
    REPLY = enum.auto()

    @classmethod
    def for_size(cls, size: int) -> "Lane":
        return cls.BULK if size > BULK_SIZE else cls.PLAIN


_MAX_THREADS = {Lane.PLAIN: 8, Lane.BULK: 2, Lane.GRAMMAR: 2, Lane.REPLY: 4}


class Workers:
    def __init__(self) -> None:
        self._pools = {lane: _ThreadPool(lane) for lane in Lane}
        self._preparing = [pool for lane, pool in self._pools.items() if lane is not Lane.REPLY]

    @property
    def num_preparing(self) -> int:
        """Tasks that wait or run for a request that has not reached the engine."""
        return sum(len(pool.tasks()) for pool in self._preparing)

    async def run(self, lane: Lane, function: Callable[..., _Result], *args: object) -> _Result:
        """If this is cancelled, `function` never starts, or `check_cancelled` raises inside it."""
        pool, task = self._pools[lane], _Task(functools.partial(function, *args))
        try:
            pool.add(task)
            await asyncio.wrap_future(task.settled)
            result: _Result = task.take_result()
            return result
        finally:
            pool.abandon(task)

    def fail_preparing(self, make_error: Callable[[], Exception]) -> None:
        """The callers get the error at once, whether or not their work can be interrupted."""
        for pool in self._preparing:
            for task in pool.tasks():
                task.settle(make_error())
                pool.abandon(task)


class _Task:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.settled: Future[None] = Future()
        self.abandoned = threading.Event()
        self._function = function
        self._result: Any = None
        self._errors: list[Exception] = []

    def run(self) -> None:
        try:
            with cancelled_by(self.abandoned):
                self._result = self._function()
        except Cancelled:
            pass  # Nobody is waiting.
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            if not isinstance(error, Exception) or isinstance(error, MemoryError):
                self._errors.append(report_failure(error))
            elif not self.abandoned.is_set():
                self._errors.append(error)

    def settle(self, error: Exception | None = None) -> None:
        if error is not None:
            self._errors.append(error)
        with contextlib.suppress(InvalidStateError):  # It was cancelled, or failed by a shutdown.
            self.settled.set_result(None)

    def take_result(self) -> Any:
        # An error's traceback holds this task. If the task kept the error, that cycle would keep
        # a refused request's megabytes until the next full collection.
        if self._errors:
            raise self._errors.pop()
        return self._result


class _ThreadPool:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._changed = threading.Condition()  # Guards all that follows.
        self._waiting: OrderedDict[_Task, None] = OrderedDict()
        self._running: set[_Task] = set()
        self._num_threads = 0

    def tasks(self) -> list[_Task]:
        with self._changed:
            return [*self._waiting, *self._running]

    def add(self, task: _Task) -> None:
        with self._changed:
            self._waiting[task] = None
            self._changed.notify()
            num_tasks = len(self._waiting) + len(self._running)
            if self._num_threads < min(num_tasks, _MAX_THREADS[self._lane]):
                name = f"tokenmill-{self._lane.name.lower()}"
                threading.Thread(target=self._serve, name=name, daemon=True).start()
                self._num_threads += 1

    def abandon(self, task: _Task) -> None:
        task.abandoned.set()
        with self._changed:
            self._waiting.pop(task, None)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A call of its own, so that an idle thread holds nothing of its last task."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                self._num_threads -= 1
                return False
            task, _ = self._waiting.popitem(last=False)
            self._running.add(task)
        task.run()
        with self._changed:
            self._running.remove(task)  # First, so that a caller who has its result counts zero.
        task.settle()
        return True
