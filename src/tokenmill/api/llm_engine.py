"""The engine stepped by its caller, with no thread of its own."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from tokenmill.api.arguments import checked, labels_of, refuse_lora
from tokenmill.api.base import EngineClient
from tokenmill.api.failures import report_failure
from tokenmill.api.loading import LoadedModel, load_model
from tokenmill.api.prepare import Submission
from tokenmill.api.prompts import Tokenization
from tokenmill.config import EngineArgs
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.request import Request
from tokenmill.inputs import PromptType
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class LLMEngine(EngineClient):
    """For one thread at a time. An interrupted call, as by Ctrl-C, drops every request."""

    def __init__(self, args: EngineArgs, model: LoadedModel | None = None) -> None:
        # Steps need only be short enough for Ctrl-C, and long ones are the most efficient.
        super().__init__(args, model or load_model(args), EngineConfig().idle_step_seconds)
        self._changing = False
        self._unread: dict[Request, None] = {}  # An ordered set. Aborts leave outputs here.

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        priority: int = 0,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        refuse_lora(lora_request)
        tokenization = Tokenization.of(tokenization_kwargs)
        (request,) = self._prepare([Submission(prompt, params, request_id, priority, tokenization)])
        self._change(self._engine.add, request)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Ends every request with one of these ids. The next `step` returns their last outputs."""
        self._change(self._abort, labels_of(request_ids))

    def step(self) -> list[RequestOutput]:
        """Computes one batch, and returns the outputs that are due by their `output_kind`."""
        return list(self._change(self._advance).values())

    def get_num_unfinished_requests(self) -> int:
        """Those whose last output `step` has not returned yet."""
        live = self._engine.requests
        return len(live) + sum(request.key not in live for request in self._unread)

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def reset_prefix_cache(self) -> bool:
        self._change(self._engine.reset_prefix_cache)
        return True

    def run_all(
        self,
        submissions: list[Submission],
        on_output: Callable[[RequestOutput], None],
    ) -> list[RequestOutput]:
        """The whole outputs of a batch, in its order. However this ends, none of it is left."""
        requests = self._prepare(submissions, RequestOutputKind.FINAL_ONLY)
        return self._change(self._run_all, requests, on_output)

    def _prepare(
        self,
        submissions: list[Submission],
        output_kind: RequestOutputKind | None = None,
    ) -> list[Request]:
        self.refuse_after_fork()
        try:
            collectors = self._preparer.prepare(checked(submissions, output_kind), time.monotonic())
        except MemoryError as error:
            raise report_failure(error) from error
        return [collector.new_request(collector) for collector in collectors]

    def _change(self, action: Callable[..., _Result], *arguments: object) -> _Result:
        """Ctrl-C can land between any two lines, so nothing is mended: the tables are made anew."""
        self.refuse_after_fork()
        if self._changing:  # A second Ctrl-C landed in the clean-up below.
            self._clear()
        try:
            self._changing = True
            result = action(*arguments)
            self._changing = False
        except BaseException:
            self._clear()
            raise
        return result

    def _clear(self) -> None:
        self._engine.clear()
        self._unread.clear()
        self._changing = False

    def _run_all(
        self, requests: list[Request], on_output: Callable[[RequestOutput], None]
    ) -> list[RequestOutput]:
        self._engine.add(*requests)
        outputs: dict[Request, RequestOutput] = {}
        own = set(requests)  # Those from `add_request` keep their outputs for `step`.
        while len(outputs) < len(requests):
            self._engine.step()
            self._collect()
            for request in [each for each in self._unread if each in own]:
                del self._unread[request]
                if request.recipient.finished:
                    outputs[request] = request.recipient.take(request)
                    on_output(outputs[request])
        return [outputs[request] for request in requests]

    def _abort(self, labels: frozenset[str]) -> None:
        self._engine.abort_labelled(labels)
        self._collect()

    def _advance(self) -> dict[Request, RequestOutput]:
        if self._engine.requests:
            self._engine.step()
            self._collect()
        unread, self._unread = self._unread, {}
        return {each: each.recipient.take(each) for each in unread if each.recipient.has_output}

    def _collect(self) -> None:
        while updates := self._engine.take_updates():  # An abort below makes more.
            for update in updates:
                request, collector = update.request, update.request.recipient
                was_sound = collector.error is None
                collector.add(update)
                self._unread[request] = None
                if was_sound and collector.error is not None:
                    # An output has no field for the reason.
                    logger.warning("Request %r ends: %s", request.prepared.label, collector.error)
                    self._engine.abort(request)
