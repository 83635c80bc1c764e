"""The reading end of an asynchronous request."""

import asyncio
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Generic, Self

from tokenmill.api.collector import Collector, Output
from tokenmill.api.failures import about_prompt
from tokenmill.api.memory import Account
from tokenmill.engine.request import ChoiceUpdate, Prompt, Request
from tokenmill.exceptions import GenerationError, TokenmillError


class Mailbox(Generic[Output]):
    """What the engine's thread knows of a reader. It is used on the reader's loop only."""

    def __init__(self, collector: Collector[Output]) -> None:
        self.loop = asyncio.get_running_loop()
        self.collector = collector
        self.changed = asyncio.Event()
        self.on_change: Callable[[], None] = self.changed.set
        self._error: TokenmillError | None = None

    def put(self, update: ChoiceUpdate) -> bool:
        """Returns whether the request should go on."""
        if self._error is not None:  # What follows a lost update would make a wrong answer.
            return False
        self.collector.add(update)
        self.on_change()
        return self.collector.error is None

    def fail(self, error: TokenmillError) -> None:
        self._error = error
        self.on_change()

    def take(self) -> Output | None:
        """The output that is due, if any. Raises if the request has failed."""
        if self.collector.error is not None:
            raise copy.copy(self.collector.error)  # Its traceback would form a cycle.
        if self.collector.has_output:
            return self.collector.take()
        if self._error is not None and not self.collector.finished:
            raise self._error
        return None


class RequestStream(Generic[Output]):
    """Yields a request's outputs. Closing it, or dropping it, aborts that request alone.

    The engine holds the mailbox and never the stream, so nothing keeps a dropped stream alive.
    """

    def __init__(
        self, mailbox: Mailbox[Output], abort: Callable[[Request], None], account: Account
    ) -> None:
        self._mailbox = mailbox
        self._collector = mailbox.collector
        self._abort: Callable[[Request], None] | None = abort
        self._account = account
        account.hold()

    @property
    def prompt(self) -> Prompt:
        """The engine's own, whose ids must not be changed."""
        return self._collector.request.prepared.prompt

    @property
    def prompt_token_ids(self) -> list[int]:
        return list(self.prompt.token_ids)

    def close(self) -> None:
        """Never blocks. A reader that goes on gets a last output with finish_reason "abort"."""
        abort, self._abort = self._abort, None
        if abort is not None:
            self._account.release()
            if not self._collector.finished:
                abort(self._collector.request)

    def _take(self) -> Output | None:
        try:
            output = self._mailbox.take()
        except TokenmillError:
            self.close()
            raise
        if self._collector.finished:
            self.close()
        return output

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while (output := self._take()) is None:
            if self._collector.finished:
                raise StopAsyncIteration
            self._mailbox.changed.clear()
            await self._mailbox.changed.wait()
        return output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class MergedStreams(Generic[Output]):
    """The sole reader of a call's streams. It gives their outputs as they come."""

    def __init__(self, streams: Sequence[RequestStream[Output]]) -> None:
        self.prompts = [stream.prompt for stream in streams]
        self._streams = streams
        self._due = OrderedDict.fromkeys(range(len(streams)))  # Those that may have an output.
        self._changed = asyncio.Event()
        for index, stream in enumerate(streams):
            # It must not hold `self`, or the engine would keep the streams alive.
            stream._mailbox.on_change = functools.partial(_mark, self._due, index, self._changed)

    async def next_output(self) -> tuple[int, Output]:
        """With the index of its prompt. There must be one to come."""
        while True:
            while not self._due:
                self._changed.clear()
                await self._changed.wait()
            index, _ = self._due.popitem(last=False)
            try:
                output = self._streams[index]._take()
            except GenerationError as error:
                if len(self._streams) > 1:
                    about_prompt(error, index)
                raise
            if output is not None:
                self._due[index] = None  # A failure may have come behind this output.
                return index, output

    async def only_outputs(self) -> list[Output]:
        """For requests that have one output each. If one fails, or the caller leaves, all end."""
        try:
            outputs = dict([await self.next_output() for _ in self._streams])
        finally:
            self.close()
        return [outputs[index] for index in range(len(outputs))]

    def close(self) -> None:
        """Aborts what is unfinished, from the back so that the engine starts none meanwhile."""
        for stream in reversed(self._streams):
            stream.close()


def _mark(due: OrderedDict[int, None], index: int, changed: asyncio.Event) -> None:
    due[index] = None
    changed.set()
