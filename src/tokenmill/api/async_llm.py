"""The engine for asyncio programs: it runs on a thread of its own, and each request is a stream."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

from tokenmill.api import footprint
from tokenmill.api.arguments import (
    PAUSE_MODES,
    checked,
    labels_of,
    one_each,
    refuse_stat_loggers,
    snapshot,
    with_text,
)
from tokenmill.api.base import EngineClient
from tokenmill.api.budget import TOKEN_BYTES
from tokenmill.api.collector import Collector
from tokenmill.api.engine_thread import EngineThread
from tokenmill.api.failures import about_prompt
from tokenmill.api.memory import Account, MemoryBound, call_account
from tokenmill.api.pooling.prepare import pooling_submissions, prepare_pooling
from tokenmill.api.pooling.scoring import Scoring
from tokenmill.api.prepare import RequestOptions, Submission
from tokenmill.api.prompts import Tokenization
from tokenmill.api.stream import Mailbox, RequestStream
from tokenmill.api.workers import BULK_SIZE, Lane, Workers
from tokenmill.config import EngineArgs
from tokenmill.engine.records import Ledger, Stats
from tokenmill.engine.request import Request
from tokenmill.exceptions import (
    EngineDeadError,
    GenerationError,
    RequestAbortedError,
    UnsupportedError,
)
from tokenmill.inputs import PromptType
from tokenmill.loading import LoadedModel, load_model
from tokenmill.outputs import (
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from tokenmill.pooling_params import PoolingParams
from tokenmill.runner.disk import DiskStore
from tokenmill.sampling_params import SamplingParams
from tokenmill.utils import checks
from tokenmill.utils.caller import scoped_salt

logger = logging.getLogger(__name__)

_BUSY_STEP_SECONDS = 0.25  # The longest that a stream should wait while a prompt is read.


@dataclasses.dataclass(eq=False)
class _Preparation:
    """A call whose prompts are still being tokenised, and that an abort must not miss."""

    labels: frozenset[str]
    aborted: frozenset[str] = frozenset()


class AsyncLLM(EngineClient):
    def __init__(self, args: EngineArgs, model: LoadedModel | None = None) -> None:
        """Loads the model, unless one is given. One that is given stays open after `shutdown`."""
        super().__init__(args, model or load_model(args), _BUSY_STEP_SECONDS)
        if self._model.grammars is not None:
            with contextlib.suppress(UnsupportedError):  # A request for a grammar will say why.
                self._model.grammars.prepare()  # Now, since it would stall streams later.
        self._logs_requests = args.enable_log_requests
        self._max_open = args.max_num_seqs + args.max_num_queued_reqs
        self._preparations: set[_Preparation] = set()
        self.workers = Workers()
        self.memory = MemoryBound(
            int(args.max_open_request_bytes or 0), args.gpu_memory_utilization
        )
        store = self._model.store
        flush = store.flush if isinstance(store, DiskStore) else None
        self._thread = EngineThread(
            self._engine, self._max_open, flush, None if model else self._model.close
        )
        workers, thread = self.workers, self._thread  # The callback must not keep `self` alive.
        thread.stopped.add_done_callback(lambda _: workers.fail_preparing(thread.dead_error))
        weakref.finalize(self, _stop_unless_forked, self._thread, self._pid)

    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        start_engine_loop: bool = True,
        usage_context: object = None,
        stat_loggers: object = None,
    ) -> Self:
        """The engine's thread always starts, and no usage is reported."""
        refuse_stat_loggers(stat_loggers)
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
        prompt_text: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
        data_parallel_rank: int | None = None,
        reasoning_ended: bool | None = None,
        reasoning_parser_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """The request starts with the iteration, and is aborted if the iteration ends early.

        The last four are vLLM's for tracing, data parallelism and a reasoning parser. This engine
        has none of them.
        """
        constraint = getattr(sampling_params, "structured_outputs", None)
        if reasoning_ended is False and constraint and not getattr(constraint, "reasoning", None):
            raise UnsupportedError(
                "reasoning_ended=False is not supported: the constraint would hold from the first "
                "token. Use StructuredOutputsParams(reasoning=...).",
                parameter="reasoning_ended",
            )
        prompt = with_text(prompt, prompt_text)
        with await self.open(
            prompt,
            sampling_params,
            request_id,
            priority,
            tokenization_kwargs=tokenization_kwargs,
            lora_request=lora_request,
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
        lora_request: object = None,
    ) -> list[RequestStream]:
        """Queues all the prompts or none. With `score_only`, no token is generated.

        Raises VLLMValidationError, QueueFullError or EngineDeadError.
        """
        checks.text("request_id", label)  # Now, since any `abort` looks at it from here on.
        tokenization = Tokenization.of(tokenization_kwargs)
        options = RequestOptions(
            label=label, priority=priority, tokenization=tokenization, lora=lora_request
        )
        # The caller may reuse its objects for the next request before a worker has read them.
        batch = list(map(snapshot, checks.items("prompts", prompts)))
        given = params if isinstance(params, list | tuple) else [params]
        copies = {id(one): snapshot(one) for one in given}
        each = one_each("sampling_params", params, len(batch))
        submissions = [
            Submission(prompt, copies[id(one)], options, score_only)
            for prompt, one in zip(batch, each, strict=True)
        ]
        arrival = time.monotonic() if arrival_time is None else arrival_time
        return await self._start(
            submissions, lambda: self._preparer.prepare(checked(submissions), arrival)
        )

    async def submit(
        self, submissions: Sequence[Submission], arrival_time: float | None = None
    ) -> list[RequestStream]:
        """The server's `open_many`: it copies nothing, and trusts the params and labels.

        The submissions are one request, and together stay within `max_request_bytes`.
        """
        arrival = time.monotonic() if arrival_time is None else arrival_time
        return await self._start(
            submissions, lambda: self._preparer.prepare(submissions, arrival, as_one=True)
        )

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None,
        request_id: str,
        lora_request: object = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        reasoning_ended: bool | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields a pooling model's one output. The request starts with the iteration."""
        (output,) = await self.encode_many(
            [prompt],
            pooling_params,
            request_id,
            priority,
            tokenization_kwargs=tokenization_kwargs,
            lora_request=lora_request,
        )
        yield output

    async def encode_many(
        self,
        prompts: Sequence[PromptType],
        params: PoolingParams | Sequence[PoolingParams] | None,
        label: str,
        priority: int = 0,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        arrival_time: float | None = None,
        lora_request: object = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """The outputs of all the prompts, or an error. Cancelling the call aborts them all."""
        options = RequestOptions(
            label=checks.text("request_id", label),
            priority=checks.integer("priority", priority),
            tokenization=Tokenization.of(tokenization_kwargs),
            lora=lora_request,
        )
        batch = list(map(snapshot, checks.items("prompts", prompts)))
        submissions = pooling_submissions(batch, params, None, [options] * len(batch))
        arrival = time.monotonic() if arrival_time is None else arrival_time
        with call_account(self.memory) as account:
            requests = await self._queue(
                account,
                [label] * len(batch),
                batch,
                lambda: prepare_pooling(self.args, self._model, submissions, arrival, as_one=True),
            )
            await self._wait_for_all(requests)
            num_tokens = sum(len(request.prepared.prompt_token_ids) for request in requests)
            account.overdraw(num_tokens * TOKEN_BYTES)  # The outputs have their ids in lists.
            take_all = functools.partial(_take_outputs, requests)
            if num_tokens <= BULK_SIZE:
                return take_all()
            return await self.workers.run(Lane.REPLY, take_all)

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        label: str,
        priority: int = 0,
        *,
        pooling_params: PoolingParams | None = None,
        max_tokens_per_query: int | None = None,
        max_tokens_per_doc: int | None = None,
        chat_template: str | None = None,
        cache_salt: str | None = None,
        **options: Any,
    ) -> list[ScoringRequestOutput]:
        """Scores each document against its query, or the one query. See `encode_many`."""
        limits = max_tokens_per_query, max_tokens_per_doc
        scoring = Scoring(
            self.model_config,
            queries,
            documents,
            pooling_params,
            *limits,
            chat_template,
            cache_salt,
        )
        prompts = cast(list[PromptType], scoring.prompts)
        outputs = await self.encode_many(prompts, scoring.params, label, priority, **options)
        return await self.workers.run(Lane.REPLY, scoring.scores, outputs, size=len(outputs))

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_config.supported_tasks

    async def abort(self, request_id: str | Iterable[str], internal: bool = False) -> None:
        """Ends every open request with one of these ids, and returns when their blocks are free."""
        self.refuse_after_fork()
        labels = labels_of(request_id)
        for preparation in self._preparations.copy():
            preparation.aborted |= preparation.labels & labels
        await self._thread.call(functools.partial(self._engine.abort_labelled, labels))

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool | None = None,
        clear_cache: bool = True,
    ) -> None:
        """Nothing is computed until `resume_generation`, though requests are still taken."""
        checks.one_of("mode", mode, PAUSE_MODES)
        await self.check_health()
        await self._thread.pause("wait" if wait_for_inflight_requests else mode)
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume_generation(self) -> None:
        await self.check_health()
        await self._thread.resume()

    async def is_paused(self) -> bool:
        return self._thread.is_paused

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Running requests keep their blocks, since computing them again gives the same bits."""
        await self.check_health()
        return bool(await self._thread.call(self._engine.reset_prefix_cache))

    async def check_health(self) -> None:
        self.refuse_after_fork()
        if not self.is_running:
            raise self.dead_error

    def shutdown(self, timeout: float | None = None) -> None:
        """Open streams raise EngineDeadError. Waits up to `timeout` for the current step."""
        _stop_unless_forked(self._thread, self._pid, timeout)

    async def wait_stopped(self) -> None:
        """Returns once the engine has failed or been shut down."""
        await asyncio.wrap_future(self._thread.stopped)

    def call_on_failure(self, callback: Callable[[], None]) -> None:
        """It is called on the engine's thread, before anything else is tried."""
        self._thread.on_failure = callback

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
        self.refuse_after_fork()
        return self._thread.ledger()

    def stats(self) -> Stats:
        self.refuse_after_fork()
        stats, preparing = self._thread.stats(), self.workers.num_preparing
        return dataclasses.replace(stats, waiting=stats.waiting + preparing, preparing=preparing)

    async def _start(
        self, submissions: Sequence[Submission], prepare: Callable[[], list[Collector]]
    ) -> list[RequestStream]:
        labels = [each.options.label for each in submissions]
        params = {id(each.params): each.params for each in submissions}.values()
        prompts = [each.prompt for each in submissions]
        with call_account(self.memory) as account:
            requests = await self._queue(account, labels, [*prompts, *params], prepare)
            account.refund(footprint.unprepared_id_bytes(prompts))
            return [RequestStream(request, self._abort_request, account) for request in requests]

    async def _queue(
        self,
        account: Account,
        labels: list[str],
        given: Sequence[object],
        prepare: Callable[[], list[Any]],
    ) -> list[Request]:
        """The one way into the engine. `prepare` makes a collector for each label from the prompts
        and params that were `given`."""
        self.refuse_after_fork()
        if len(labels) > self._max_open:
            checks.refuse("prompt", f"at most {self._max_open} prompts at once", len(labels))
        self._thread.check_room(len(labels), len(self._preparations))  # And again below.
        account.charge(footprint.input_bytes(given))
        size, grammar_size = footprint.input_size(given), sum(map(footprint.grammar_size, given))
        lane = Lane.GRAMMAR if grammar_size else Lane.for_size(size)
        preparation = _Preparation(frozenset(labels))
        self._preparations.add(preparation)
        try:
            collectors = await self.workers.run(
                lane, lambda: self._admit(account, given, prepare()), size=size + grammar_size
            )
        finally:
            self._preparations.remove(preparation)

        # Nothing waits from here on, so a cancellation cannot leave a request without its stream.
        requests = [collector.new_request(Mailbox(collector)) for collector in collectors]
        self._thread.submit(requests, preparation.aborted)
        if self._logs_requests and requests:
            sizes = [len(request.prepared.prompt_token_ids) for request in requests]
            logger.info("Request %r has prompts of %s tokens.", requests[0].prepared.label, sizes)
        return requests

    def _admit(self, account: Account, given: Sequence[object], collectors: list[Any]) -> list[Any]:
        """Gives the requests their caller's own cache, and charges what they hold as they wait."""
        num_bytes = sum(map(footprint.compiled_bytes, given))
        for collector in collectors:
            prepared = collector.prepared
            if (salt := scoped_salt(prepared.cache_salt)) != prepared.cache_salt:
                collector.prepared = dataclasses.replace(prepared, cache_salt=salt)
            num_bytes += footprint.queued_bytes(collector.prepared, self.model_config.pooling)
            if isinstance(collector, Collector):
                collector.budget.account = account
        account.charge(num_bytes)
        return collectors

    async def _wait_for_all(self, requests: list[Request]) -> None:
        """For the outputs of pooling requests. If one fails, or the caller leaves, all end."""
        num_done = 0
        try:
            for request in requests:
                await request.recipient.wait()
                if not request.prompt_done:
                    raise RequestAbortedError("The request was aborted.")
                num_done += 1
        except GenerationError as error:
            about_prompt(error, num_done)
            raise
        finally:
            for request in reversed(requests[num_done:]):
                self._thread.abort(request)

    def _abort_request(self, request: Request) -> None:
        """A stream holds this method, and through it keeps the engine from being collected."""
        self._thread.abort(request)


def _take_outputs(requests: list[Request]) -> list[PoolingRequestOutput[PoolingOutput]]:
    return [request.recipient.collector.take(request) for request in requests]


def _stop_unless_forked(thread: EngineThread, pid: int, timeout: float | None = None) -> None:
    if os.getpid() == pid:
        thread.stop(timeout)
