"""The thread that drives an engine. Commands go in between steps, and updates come out."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tokenmill.api.failures import report_failure
from tokenmill.api.stream import Mailbox
from tokenmill.engine.engine import Engine
from tokenmill.engine.records import Ledger, Stats
from tokenmill.engine.request import ChoiceUpdate, Request
from tokenmill.exceptions import EngineDeadError, QueueFullError

logger = logging.getLogger(__name__)

_RESERVE_BYTES = 4 * 2**20  # Never touched, and freed for the way out in case no other is left.

_Result = TypeVar("_Result")
_Command = tuple[Callable[[], object], Future[Any] | None]
_Delivery = tuple[Mailbox[Any], ChoiceUpdate]


class EngineThread:
    """It puts each request's updates in its mailbox. Every method may be called from any thread."""

    def __init__(
        self,
        engine: Engine,
        max_open: int,
        on_stop: Callable[[], None] | None,
        on_exit: Callable[[], None] | None,
    ) -> None:
        """`on_stop` is called after a shutdown while the cache is intact, and `on_exit` last."""
        self.failure: BaseException | None = None
        self.is_paused = False  # Written only on the engine's thread.
        self.stopped = _uncancellable_future()
        self.on_failure: Callable[[], None] | None = None  # Called first of all, on its thread.
        self._reserve = bytes(_RESERVE_BYTES)
        self._engine = engine
        self._max_open = max_open
        self._on_stop, self._on_exit = on_stop, on_exit
        self._inbox: queue.SimpleQueue[_Command] = queue.SimpleQueue()  # Safe inside `__del__`.
        self._lock = threading.Lock()  # Guards the next four fields. Never held during a step.
        self._accepting = True
        self._num_submitted = 0
        self._arriving: set[Request] = set()  # Submitted, and still in the inbox.
        self._mailboxes: dict[Request, Mailbox[Any]] = {}  # Until the last update is on its way.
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

    def submit(self, mailboxes: Sequence[Mailbox[Any]], aborted: Collection[str]) -> None:
        """Requests whose labels were `aborted` meanwhile are added, and then ended at once."""
        requests = [mailbox.collector.request for mailbox in mailboxes]
        with self._lock:
            self.check_room(len(requests))
            try:
                self._arriving.update(requests)
                self._mailboxes.update(zip(requests, mailboxes, strict=True))
                self._inbox.put((functools.partial(self._add, requests, aborted), None))
            except MemoryError:
                self._arriving.difference_update(requests)
                for request in requests:
                    self._mailboxes.pop(request, None)
                raise
            self._num_submitted += len(requests)

    def abort(self, request: Request) -> None:
        """Takes no lock, since the garbage collector may call it at any point."""
        if self._accepting:
            self._inbox.put((functools.partial(self._engine.abort, request), None))

    async def call(self, action: Callable[[], _Result]) -> _Result | None:
        """Runs `action` between two steps. What it ends is delivered before this returns.

        The result is None if the engine has stopped.
        """
        done = _uncancellable_future()
        with self._lock:
            if not self._accepting:
                return None
            self._inbox.put((action, done))
        result: _Result | None = await asyncio.wrap_future(done)
        return result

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
        """Each stage of the way out is tried, whichever of those before it failed."""
        try:
            self._serve()
        except BaseException as failure:
            self.failure, self._accepting = failure, False
        self._reserve = b""
        try:
            if self.failure is not None:
                _attempt(self.on_failure)
                _attempt(self._log_failure)
            _attempt(self._deliver)
            if self.failure is None:
                _attempt(self._on_stop)
            _attempt(self._fail_open_requests)
            _attempt(self._answer_commands)
            _attempt(self._on_exit)
        finally:
            self.stopped.set_result(None)

    def _log_failure(self) -> None:
        logger.error("The engine failed.", exc_info=self.failure)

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

    def _obey(self, action: Callable[[], object], done: Future[Any] | None) -> None:
        result = None
        try:
            result = action()
        finally:
            if done is not None:
                try:
                    self._deliver()
                finally:
                    done.set_result(result)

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
        by_loop: dict[asyncio.AbstractEventLoop, list[_Delivery]] = {}
        updates = self._engine.take_updates()
        for update in updates:
            mailbox = self._mailboxes[update.request]
            by_loop.setdefault(mailbox.loop, []).append((mailbox, update))
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(self._put_all, deliveries)
            except RuntimeError:  # The loop is closed, so nobody will read them.
                for _, update in deliveries:
                    self.abort(update.request)
        for update in updates:
            if update.finish_reason is not None and update.request.key not in self._engine.requests:
                with self._lock:
                    self._mailboxes.pop(update.request, None)

    def _put_all(self, deliveries: list[_Delivery]) -> None:
        """Runs on the readers' event loop."""
        for mailbox, update in deliveries:
            try:
                goes_on = mailbox.put(update)
            except MemoryError as error:  # The other updates must still arrive.
                mailbox.fail(report_failure(error))
                goes_on = False
            if not goes_on:
                self.abort(update.request)

    def _fail_open_requests(self) -> None:
        with self._lock:  # Nothing is accepted after this.
            self._accepting = False
            mailboxes, self._mailboxes = self._mailboxes, {}
            _attempt(self._engine.clear)
            self._arriving.clear()
        for mailbox in mailboxes.values():
            with contextlib.suppress(RuntimeError, MemoryError):  # The first: its loop is closed.
                mailbox.loop.call_soon_threadsafe(mailbox.fail, self.dead_error())

    def _answer_commands(self) -> None:
        while not self._inbox.empty():
            _, done = self._inbox.get()
            if done is not None:
                done.set_result(None)


def _attempt(stage: Callable[[], None] | None) -> None:
    try:
        if stage is not None:
            stage()
    except BaseException:
        with contextlib.suppress(MemoryError):
            logger.exception("The engine did not stop cleanly.")


def _uncancellable_future() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
