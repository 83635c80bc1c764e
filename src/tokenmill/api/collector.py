"""Merges a request's updates into the outputs that its caller reads, however seldom that is."""

import functools
import logging
import time
from collections.abc import Callable, Iterable

from tokenmill.api.budget import TOKEN_BYTES, Budget, logprob_bytes
from tokenmill.api.failures import report_failure
from tokenmill.api.memory import MemoryFullError
from tokenmill.engine.request import ChoiceUpdate, PreparedRequest, Request
from tokenmill.engine.step import Drawn
from tokenmill.exceptions import TokenmillError, VLLMValidationError
from tokenmill.logprobs import FlatLogprobs, Logprob, PromptLogprobs, SampleLogprobs
from tokenmill.lora.request import LoRARequest
from tokenmill.outputs import CompletionOutput, RequestMetrics, RequestOutput
from tokenmill.sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)


class PromptScores:
    """Packs a prompt's scores as the engine computes them, in a tenth of the memory of tuples."""

    def __init__(self, token_text: Callable[[int], str] | None) -> None:
        self.logprobs = FlatLogprobs(token_text)
        self.logprobs.add_position(())  # The first token has no probability.

    def __len__(self) -> int:
        return len(self.logprobs) - 1

    def extend(self, scores: Iterable[Drawn]) -> None:
        for drawn in scores:
            self.logprobs.add_position((drawn[:3], *drawn.top))


class Collector:
    """Once `error` is set, the driver must abort the request. Its choices then end in "error"."""

    def __init__(
        self,
        prepared: PreparedRequest,
        prompt: str | None,
        params: SamplingParams,
        budget: Budget,
        token_text: Callable[[int], str] | None,
        keeps_metrics: bool,
    ) -> None:
        self.prepared = prepared
        self.lora_request: LoRARequest | None = None
        self.prompt_scores = PromptScores(token_text)
        self.error: TokenmillError | None = None
        self._prompt = prompt
        self._kind = params.output_kind
        self._is_flat = params.flat_logprobs
        self.budget = budget
        self._token_bytes = TOKEN_BYTES + logprob_bytes(prepared.sampling.num_logprobs)
        self._token_text = token_text
        self._keeps_metrics = keeps_metrics
        self._choices: dict[int, CompletionOutput] = {}  # With DELTA, what is not read yet.
        self._advanced: set[int] = set()
        self._num_unfinished = prepared.n
        self._num_generated = 0
        self._has_begun = False
        self._awaits_prompt_scores = prepared.prompt_scoring is not None
        self._prompt_logprobs: PromptLogprobs | None = None

    @functools.cached_property
    def prompt_token_ids(self) -> list[int]:
        """A copy, since the caller may change it."""
        return list(self.prepared.prompt_token_ids)

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    @property
    def has_output(self) -> bool:
        return bool(self._advanced) and (
            self._kind is not RequestOutputKind.FINAL_ONLY or not self._num_unfinished
        )

    def new_request(self, recipient: object) -> Request:
        return Request(self.prepared, recipient, prompt_scores=self.prompt_scores)

    def add(self, update: ChoiceUpdate) -> None:
        choice = self._choices.get(update.index)
        if choice is None:
            choice = self._choices[update.index] = CompletionOutput(update.index, "", [])
            if self.prepared.sampling.num_logprobs is not None:
                choice.cumulative_logprob, choice.logprobs = 0.0, self._no_logprobs()
        if self.error is None and update.error is not None:
            logger.error("Request %r failed.", self.prepared.label, exc_info=update.error)
            self.error = update.error
        if self.error is None and update.conflict is not None:  # The caller's fault, so not logged.
            self.error = update.conflict
        if self.error is None:
            try:
                self._extend(choice, update)
            except (VLLMValidationError, MemoryFullError) as error:
                self.error = error.with_traceback(None)
            except MemoryError as error:
                self.error = report_failure(error)
        if update.finish_reason is not None:
            choice.finish_reason = "error" if self.error else update.finish_reason
            choice.stop_reason = None if self.error else update.stop_reason
            self._num_unfinished -= 1
        self._advanced.add(update.index)

    def take(self, request: Request) -> RequestOutput:
        """The choices that advanced since the last call, if `has_output`."""
        output = RequestOutput(
            self.prepared.label,
            self._prompt,
            self.prompt_token_ids,
            self._prompt_logprobs,
            [self._take_choice(self._choices[index]) for index in sorted(self._advanced)],
            self.finished,
            self._metrics(request) if self._keeps_metrics else None,
            request.num_cached_tokens,
            request.num_cache_creation_tokens,
            self.lora_request,
        )
        self._advanced.clear()
        if self._kind is RequestOutputKind.DELTA:
            self._prompt_logprobs = None
        return output

    def _extend(self, choice: CompletionOutput, update: ChoiceUpdate) -> None:
        if update.token_ids and not self._has_begun and self.budget.account is not None:
            self._has_begun = True  # From here on the prompt is in lists.
            num_bytes = len(self.prepared.prompt_token_ids) * TOKEN_BYTES
            self.budget.account.charge(num_bytes, is_output=True)
        if self._awaits_prompt_scores and update.request.prompt_done:
            self._awaits_prompt_scores = False
            packed = self.prompt_scores.logprobs
            self._prompt_logprobs = packed if self._is_flat else list(packed)
        self.budget.charge(len(update.token_ids) * self._token_bytes, "max_tokens")
        self._num_generated += len(update.token_ids)
        choice.text += update.text
        choice.token_ids += update.token_ids
        if choice.logprobs is not None and choice.cumulative_logprob is not None:
            for drawn in update.scores:
                self._add_position(choice.logprobs, drawn)
                choice.cumulative_logprob += drawn.logprob

    def _take_choice(self, choice: CompletionOutput) -> CompletionOutput:
        taken = CompletionOutput(
            choice.index,
            choice.text,
            choice.token_ids,
            choice.cumulative_logprob,
            choice.logprobs,
            choice.finish_reason,
            choice.stop_reason,
        )
        if self._kind is RequestOutputKind.DELTA:
            self.budget.refund(len(choice.token_ids) * self._token_bytes)
            choice.text, choice.token_ids = "", []
            choice.logprobs = None if choice.logprobs is None else self._no_logprobs()
            if choice.finish_reason is not None:
                del self._choices[choice.index]
        elif choice.finish_reason is None:
            taken.token_ids = choice.token_ids.copy()
            taken.logprobs = None if choice.logprobs is None else choice.logprobs.copy()
        return taken

    def _no_logprobs(self) -> SampleLogprobs:
        return FlatLogprobs(self._token_text) if self._is_flat else []

    def _add_position(self, logprobs: SampleLogprobs, drawn: Drawn) -> None:
        entries, text = (drawn[:3], *drawn.top), self._token_text
        if isinstance(logprobs, FlatLogprobs):
            logprobs.add_position(entries)
        else:
            logprobs.append(
                {
                    token: Logprob(logprob, rank, None if text is None else text(token))
                    for token, logprob, rank in entries
                }
            )

    def _metrics(self, request: Request) -> RequestMetrics:
        arrival, first = self.prepared.arrival_time, request.first_token_time
        return RequestMetrics(
            arrival_time=arrival + time.time() - time.monotonic(),
            queued_ts=request.queued_time,
            scheduled_ts=request.scheduled_time or 0.0,
            first_token_ts=first or 0.0,
            last_token_ts=request.last_token_time or 0.0,
            first_token_latency=0.0 if first is None else first - arrival,
            num_generation_tokens=self._num_generated,
        )
