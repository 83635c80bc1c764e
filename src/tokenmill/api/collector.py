"""Merges a request's updates into the outputs that its caller reads, however seldom that is."""

import time
from collections.abc import Callable

from tokenmill.engine.request import ChoiceUpdate, PreparedRequest, Request
from tokenmill.engine.step import Drawn
from tokenmill.logprobs import Logprob, PromptLogprobs
from tokenmill.outputs import CompletionOutput, RequestMetrics, RequestOutput
from tokenmill.sampling_params import RequestOutputKind


class Collector:
    def __init__(
        self,
        prepared: PreparedRequest,
        prompt: str | None,
        kind: RequestOutputKind,
        token_text: Callable[[int], str] | None,
        keeps_metrics: bool,
    ) -> None:
        self.prompt_token_ids = prepared.prompt_token_ids.copy()  # The caller may change this one.
        self._spec = prepared
        self._prompt = prompt
        self._kind = kind
        self._token_text = token_text
        self._keeps_metrics = keeps_metrics
        self._choices: dict[int, CompletionOutput] = {}  # With DELTA, what is not read yet.
        self._advanced: set[int] = set()
        self._num_unfinished = prepared.n
        self._num_generated = 0
        self._prompt_logprobs: PromptLogprobs | None = None

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    @property
    def has_output(self) -> bool:
        return bool(self._advanced) and (
            self._kind is not RequestOutputKind.FINAL_ONLY or not self._num_unfinished
        )

    def add(self, update: ChoiceUpdate) -> None:
        if not self._choices:
            self._prompt_logprobs = self._score_prompt(update.request)
        choice = self._choices.get(update.index)
        if choice is None:
            choice = self._choices[update.index] = CompletionOutput(update.index, "", [])
            if self._spec.sampling.num_logprobs is not None:
                choice.cumulative_logprob, choice.logprobs = 0.0, []
        choice.text += update.text
        choice.token_ids += update.token_ids
        if choice.logprobs is not None and choice.cumulative_logprob is not None:
            for drawn in update.scores:
                choice.logprobs.append(self._logprobs(drawn))
                choice.cumulative_logprob += drawn.logprob
        if update.finish_reason is not None:
            choice.finish_reason, choice.stop_reason = update.finish_reason, update.stop_reason
            self._num_unfinished -= 1
        self._num_generated += len(update.token_ids)
        self._advanced.add(update.index)

    def take(self, request: Request) -> RequestOutput:
        """The choices that advanced since the last call, if `has_output`."""
        output = RequestOutput(
            self._spec.label,
            self._prompt,
            self.prompt_token_ids,
            self._prompt_logprobs,
            [self._take_choice(self._choices[index]) for index in sorted(self._advanced)],
            self.finished,
            self._metrics(request) if self._keeps_metrics else None,
            request.num_cached_tokens,
            request.num_cache_creation_tokens,
        )
        self._advanced.clear()
        if self._kind is RequestOutputKind.DELTA:
            self._prompt_logprobs = None
        return output

    def _take_choice(self, choice: CompletionOutput) -> CompletionOutput:
        if choice.finish_reason is not None:
            return choice
        logprobs = choice.logprobs
        taken = CompletionOutput(
            choice.index,
            choice.text,
            choice.token_ids.copy(),
            choice.cumulative_logprob,
            None if logprobs is None else logprobs.copy(),
        )
        if self._kind is RequestOutputKind.DELTA:
            choice.text = ""
            choice.token_ids.clear()
            if logprobs:
                logprobs.clear()
        return taken

    def _score_prompt(self, request: Request) -> PromptLogprobs | None:
        if self._spec.prompt_scoring is None or not request.prompt_done:
            return None
        return [None, *map(self._logprobs, request.prompt_scores)]

    def _logprobs(self, drawn: Drawn) -> dict[int, Logprob]:
        text = self._token_text
        return {
            token: Logprob(logprob, rank, None if text is None else text(token))
            for token, logprob, rank in (drawn[:3], *drawn.top)
        }

    def _metrics(self, request: Request) -> RequestMetrics:
        arrival, first = self._spec.arrival_time, request.first_token_time
        return RequestMetrics(
            arrival_time=arrival + time.time() - time.monotonic(),
            queued_ts=request.queued_time,
            scheduled_ts=request.scheduled_time or 0.0,
            first_token_ts=first or 0.0,
            last_token_ts=request.last_token_time or 0.0,
            first_token_latency=0.0 if first is None else first - arrival,
            num_generation_tokens=self._num_generated,
        )
