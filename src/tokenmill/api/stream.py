"""The reading end of an asynchronous request."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

from tokenmill.api.collector import Collector
from tokenmill.api.memory import Account
from tokenmill.api.pooling.collector import PoolingCollector
from tokenmill.engine.request import ChoiceUpdate, Request
from tokenmill.exceptions import TokenmillError
from tokenmill.outputs import RequestOutput

_Collector = TypeVar("_Collector", Collector, PoolingCollector)


class Mailbox(Generic[_Collector]):
    """What the engine's thread knows of a reader. It is used on the reader's loop only."""

    def __init__(self, collector: _Collector) -> None:
        self.loop = asyncio.get_running_loop()
        self.collector: _Collector = collector
        self._error: TokenmillError | None = None
        self._changed = asyncio.Event()

    def put(self, update: ChoiceUpdate) -> bool:
        """Returns whether the request should go on."""
        if self._error is not None:  # What follows a lost update would make a wrong answer.
            return False
        self.collector.add(update)
        self._changed.set()
        return self.collector.error is None

    def fail(self, error: TokenmillError) -> None:
        self._error = error
        self._changed.set()

    async def wait(self) -> bool:
        """Whether there is an output to take. False after the last one."""
        while True:
            if self.collector.error is not None:
                raise copy.copy(self.collector.error)  # Its traceback would form a cycle.
            if self.collector.has_output:
                return True
            if self.collector.finished:
                return False
            if self._error is not None:
                raise self._error
            self._changed.clear()
            await self._changed.wait()


class RequestStream:
    """Yields a request's outputs. Closing it, or dropping it, aborts that request alone.

    The engine holds the mailbox and never the stream, so nothing keeps a dropped stream alive.
    """

    def __init__(
        self, request: Request, abort: Callable[[Request], None], account: Account
    ) -> None:
        self._request = request
        self._mailbox: Mailbox[Collector] = request.recipient
        self._abort: Callable[[Request], None] | None = abort
        self._account = account
        account.hold()

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._mailbox.collector.prompt_token_ids

    @property
    def packed_prompt(self) -> Sequence[int]:
        """The engine's own ids, which must not be changed."""
        return self._request.prepared.prompt_token_ids

    def close(self) -> None:
        """Never blocks. A reader that goes on gets a last output with finish_reason "abort"."""
        abort, self._abort = self._abort, None
        if abort is not None:
            self._account.release()
            if not self._mailbox.collector.finished:
                abort(self._request)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        try:
            if not await self._mailbox.wait():
                raise StopAsyncIteration
        except TokenmillError:
            self.close()
            raise
        output = self._mailbox.collector.take(self._request)
        if output.finished:
            self.close()
        return output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
