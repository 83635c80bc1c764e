"""The thread that drives an engine. Commands go in between steps, and updates come out."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

from tokenmill.engine.engine import Engine
from tokenmill.engine.records import Ledger, Stats
from tokenmill.engine.request import ChoiceUpdate, Request
from tokenmill.exceptions import EngineDeadError, QueueFullError

logger = logging.getLogger(__name__)

_Command = tuple[Callable[[], None], Future[None] | None]


class EngineThread:
    """The recipient of each request is a `Mailbox`. Every method may be called from any thread."""

    def __init__(self, engine: Engine, max_open: int, on_exit: Callable[[], None] | None) -> None:
        self.failure: BaseException | None = None
        self.is_paused = False  # Written only on the engine's thread.
        self.stopped = _uncancellable_future()
        self._engine = engine
        self._max_open = max_open
        self._on_exit = on_exit
        self._inbox: queue.SimpleQueue[_Command] = queue.SimpleQueue()  # Safe inside `__del__`.
        self._lock = threading.Lock()  # Guards the next three fields. Never held during a step.
        self._accepting = True
        self._num_submitted = 0
        self._arriving: set[Request] = set()  # Submitted, and still in the inbox.
        self._thread = threading.Thread(target=self._main, name="tokenmill-engine", daemon=True)
        self._thread.start()

    @property
    def accepting(self) -> bool:
        return self._accepting

    def dead_error(self) -> EngineDeadError:
        if self.failure is None:
            return EngineDeadError("The engine was shut down.")
        error = EngineDeadError(f"The engine failed: {self.failure!r}")
        error.__cause__ = self.failure
        return error

    def check_room(self, num_requests: int, num_preparing: int = 0) -> None:
        if not self._accepting:
            raise self.dead_error()
        num_open = num_preparing + self._num_submitted - self._engine.counters.ended_requests
        if num_open + num_requests > self._max_open:
            raise QueueFullError(f"The queue is full: {num_open} requests are open. Retry later.")

    def submit(self, requests: list[Request], aborted: Collection[str]) -> None:
        """Requests whose labels were `aborted` meanwhile are added, and then ended at once."""
        with self._lock:
            self.check_room(len(requests))
            self._num_submitted += len(requests)
            self._arriving.update(requests)
            self._inbox.put((functools.partial(self._add, requests, aborted), None))

    def abort(self, request: Request) -> None:
        """Takes no lock, since the garbage collector may call it at any point."""
        if self._accepting:
            self._inbox.put((functools.partial(self._engine.abort, request), None))

    async def call(self, action: Callable[[], None]) -> None:
        """Runs `action` between two steps. What it ends is delivered before this returns."""
        done = _uncancellable_future()
        with self._lock:
            if not self._accepting:
                return
            self._inbox.put((action, done))
        await asyncio.wrap_future(done)

    async def pause(self, mode: str) -> None:
        """With "wait", the requests that are open now finish first. With "abort", they end."""
        if mode == "wait":
            with self._lock:
                unfinished = {*list(self._engine.requests.values()), *self._arriving}
            while unfinished and self._accepting and not self.is_paused:
                await self.call(
                    lambda: unfinished.intersection_update(self._engine.requests.values())
                )
        await self.call(functools.partial(self._pause, aborts=mode == "abort"))

    async def resume(self) -> None:
        await self.call(functools.partial(setattr, self, "is_paused", False))

    def stop(self, timeout: float | None = None) -> None:
        """Fails the open requests after the current step, and waits for that."""
        self._accepting = False
        self._inbox.put((lambda: None, None))
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def ledger(self) -> Ledger:
        """The engine's, and what is still in the inbox."""
        with self._lock:
            requests, sequences, blocks = self._engine.ledger()
            return Ledger(requests + len(self._arriving), sequences + self._num_arriving(), blocks)

    def stats(self) -> Stats:
        with self._lock:
            stats = self._engine.stats()
            return dataclasses.replace(stats, waiting=stats.waiting + self._num_arriving())

    def _num_arriving(self) -> int:
        return sum(request.prepared.n for request in self._arriving)

    def _main(self) -> None:
        try:
            self._serve()
        except BaseException as failure:
            logger.exception("The engine failed.")
            self.failure = failure
        try:
            self._fail_open_requests()
            if self._on_exit is not None:
                self._on_exit()
        finally:
            self.stopped.set_result(None)

    def _serve(self) -> None:
        engine, inbox = self._engine, self._inbox
        while self._accepting:
            if engine.requests and not self.is_paused:
                # Waking a reader earlier would have it compete for the GIL while the cores idle.
                engine.step(before_run=self._deliver)
                if not inbox.empty():  # Adding or aborting a wide request takes as long as a step.
                    self._deliver()
            else:
                self._deliver()
                self._obey(*inbox.get())
            for _ in range(inbox.qsize()):
                self._obey(*inbox.get())

    def _obey(self, action: Callable[[], None], done: Future[None] | None) -> None:
        try:
            action()
        finally:
            if done is not None:
                self._deliver()
                done.set_result(None)

    def _add(self, requests: list[Request], aborted: Collection[str]) -> None:
        with self._lock:
            self._engine.add(*requests)
            self._arriving.difference_update(requests)
        for request in requests:
            if request.prepared.label in aborted:
                self._engine.abort(request)

    def _pause(self, aborts: bool) -> None:
        self.is_paused = True
        if aborts:
            for request in list(self._engine.requests.values()):
                self._engine.abort(request)

    def _deliver(self) -> None:
        """Wakes each event loop once, however many of its requests advanced."""
        by_loop: dict[asyncio.AbstractEventLoop, list[ChoiceUpdate]] = {}
        for update in self._engine.take_updates():
            by_loop.setdefault(update.request.recipient.loop, []).append(update)
        for loop, updates in by_loop.items():
            try:
                loop.call_soon_threadsafe(self._put_all, updates)
            except RuntimeError:  # The loop is closed, so nobody will read them.
                for update in updates:
                    self.abort(update.request)

    def _put_all(self, updates: list[ChoiceUpdate]) -> None:
        """Runs on the readers' event loop."""
        for update in updates:
            if not update.request.recipient.put(update):
                self.abort(update.request)

    def _fail_open_requests(self) -> None:
        self._deliver()
        with self._lock:  # Nothing is accepted after this.
            self._accepting = False
            requests = {*self._engine.requests.values(), *self._arriving}
            self._engine.clear()
            self._arriving.clear()
        for request in requests:
            mailbox = request.recipient
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                mailbox.loop.call_soon_threadsafe(mailbox.fail, self.dead_error())
        while not self._inbox.empty():
            _, done = self._inbox.get()
            if done is not None:
                done.set_result(None)


def _uncancellable_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
