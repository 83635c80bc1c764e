"""The engine for asyncio programs: it runs on a thread of its own, and each request is a stream."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import time
import weakref
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from tokenmill.api.base import Frontend, labels_of, one_each, refuse_lora
from tokenmill.api.engine_thread import EngineThread
from tokenmill.api.loading import LoadedModel, load_model
from tokenmill.api.prepare import Order, bulk, snapshot
from tokenmill.api.stream import Mailbox, RequestStream
from tokenmill.config import EngineArgs
from tokenmill.engine.records import Ledger, Stats
from tokenmill.engine.request import Request
from tokenmill.exceptions import EngineDeadError, UnsupportedError
from tokenmill.inputs import PromptType
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams
from tokenmill.utils import checks

logger = logging.getLogger(__name__)

_BUSY_STEP_SECONDS = 0.25  # The longest that a stream should wait while a prompt is read.
_SLOW_THREADS = 2  # For grammars, and as many for bulky orders.
_BULKY_SIZE = 128 * 1024  # Characters or ids in one call.


@dataclasses.dataclass(eq=False)
class _Opening:
    """A call of `open` that is still tokenising, and that an abort must not miss."""

    label: str
    aborted: bool = False


class AsyncLLM(Frontend):
    def __init__(self, args: EngineArgs, model: LoadedModel | None = None) -> None:
        """Loads the model, unless one is given. One that is given stays open after `shutdown`."""
        super().__init__(args, model or load_model(args), _BUSY_STEP_SECONDS)
        if self._model.grammars is not None:
            with contextlib.suppress(UnsupportedError):  # A request for a grammar will say why.
                self._model.grammars.prepare()  # Now, since it would stall streams later.
        self._logs_requests = args.enable_log_requests
        self._max_open = args.max_num_seqs + args.max_num_queued_reqs
        self._opening: set[_Opening] = set()
        # Each kind of slow work queues by itself, and leaves the loop's pool to plain requests.
        self._grammar_pool = ThreadPoolExecutor(_SLOW_THREADS, "tokenmill-grammar")
        self._bulk_pool = ThreadPoolExecutor(_SLOW_THREADS, "tokenmill-bulk")
        self._thread = EngineThread(
            self._engine, self._max_open, None if model else self._model.close
        )
        weakref.finalize(self, _stop_unless_forked, self._thread, self._pid)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """The request starts with the iteration, and is aborted if the iteration ends early."""
        refuse_lora(lora_request)
        with await self.open(
            prompt, sampling_params, request_id, priority, tokenization_kwargs=tokenization_kwargs
        ) as stream:
            async for output in stream:
                yield output

    async def open(
        self,
        prompt: PromptType,
        params: SamplingParams,
        label: str,
        priority: int = 0,
        **options: Any,
    ) -> RequestStream:
        """Like `generate`, but the request is checked and queued when this returns."""
        (stream,) = await self.open_many([prompt], params, label, priority, **options)
        return stream

    async def open_many(
        self,
        prompts: Sequence[PromptType],
        params: SamplingParams | Sequence[SamplingParams],
        label: str,
        priority: int = 0,
        *,
        score_only: bool = False,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        arrival_time: float | None = None,
    ) -> list[RequestStream]:
        """Queues all the prompts or none. With `score_only`, no token is generated.

        Raises VLLMValidationError, QueueFullError or EngineDeadError.
        """
        self._refuse_after_fork()
        checks.text("request_id", label)  # Now, since any `abort` looks at it from here on.
        # The caller may reuse its objects for the next request before a worker has read them.
        batch = list(map(snapshot, checks.items("prompts", prompts)))
        if len(batch) > self._max_open:
            checks.refuse("prompt", f"at most {self._max_open} prompts at once", len(batch))
        self._thread.check_room(len(batch), len(self._opening))  # Again when they are submitted.
        given = params if isinstance(params, list | tuple) else [params]
        copies = {id(one): snapshot(one) for one in given}
        each = [copies[id(one)] for one in one_each("sampling_params", params, len(batch))]
        orders = [Order(*pair, label, priority) for pair in zip(batch, each, strict=True)]
        opening = _Opening(label)
        prepare = functools.partial(
            self._preparer.prepare,
            itertools.takewhile(lambda _: opening in self._opening, orders),  # Until cancelled.
            time.monotonic() if arrival_time is None else arrival_time,
            tokenization_kwargs=tokenization_kwargs,
            score_only=score_only,
        )
        pool = self._pool_for(batch, copies.values())
        self._opening.add(opening)
        try:
            prepared = await asyncio.get_running_loop().run_in_executor(pool, prepare)
        finally:
            self._opening.remove(opening)

        # Nothing waits from here on, so a cancellation cannot leave a request without its stream.
        requests = [Request(prepared, Mailbox(collector)) for prepared, collector in prepared]
        self._thread.submit(requests, aborted=opening.aborted)
        if self._logs_requests:
            sizes = [len(request.prepared.prompt_token_ids) for request in requests]
            logger.info("Request %r has prompts of %s tokens.", label, sizes)
        return [RequestStream(request, self._abort_request) for request in requests]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends every open request with one of these ids, and returns when their blocks are free."""
        self._refuse_after_fork()
        labels = labels_of(request_id)
        for opening in self._opening.copy():
            opening.aborted |= opening.label in labels
        await self._thread.call(functools.partial(self._engine.abort_labelled, labels))

    async def reset_prefix_cache(self) -> bool:
        await self.check_health()
        await self._thread.call(self._engine.reset_prefix_cache)
        return True

    async def check_health(self) -> None:
        self._refuse_after_fork()
        if not self.is_running:
            raise self.dead_error

    def shutdown(self, timeout: float | None = None) -> None:
        """Open streams raise EngineDeadError. Waits up to `timeout` for the current step."""
        _stop_unless_forked(self._thread, self._pid, timeout)

    async def wait_stopped(self) -> None:
        """Returns once the engine has failed or been shut down."""
        await asyncio.wrap_future(self._thread.stopped)

    @property
    def is_running(self) -> bool:
        return self._thread.accepting

    @property
    def is_stopped(self) -> bool:
        return not self._thread.accepting

    @property
    def errored(self) -> bool:
        return self._thread.failure is not None

    @property
    def dead_error(self) -> EngineDeadError:
        return self._thread.dead_error()

    def ledger(self) -> Ledger:
        return self._thread.ledger()

    def stats(self) -> Stats:
        return self._thread.stats()

    def _pool_for(
        self, prompts: list[object], params: Collection[object]
    ) -> ThreadPoolExecutor | None:
        if any(getattr(one, "structured_outputs", None) for one in params):
            return self._grammar_pool
        return self._bulk_pool if sum(map(bulk, [*prompts, *params])) > _BULKY_SIZE else None

    def _abort_request(self, request: Request) -> None:
        """A stream holds this method, and through it keeps the engine from being collected."""
        self._thread.abort(request)


def _stop_unless_forked(thread: EngineThread, pid: int, timeout: float | None = None) -> None:
    if os.getpid() == pid:
        thread.stop(timeout)
