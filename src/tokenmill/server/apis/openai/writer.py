"""The envelope, usage and event framing that chat and completion replies share."""

import time
from abc import abstractmethod
from typing import Any

import msgspec

from tokenmill.logprobs import Logprob, PromptLogprobs
from tokenmill.server.apis.openai import replies
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.apis.openai.requests import GenerationRequest, StreamOptions
from tokenmill.server.errors import ApiError
from tokenmill.server.jobs.job import Tally, Writer
from tokenmill.server.service import Service

_DONE = b"data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.

_encode = msgspec.json.Encoder().encode


def event(data: object) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def whole_body(reply: replies.Completion | replies.ChatCompletion) -> bytes:
    """Encodes choice by choice, because the encoder holds the GIL for as long as a call lasts."""
    choices = [msgspec.Raw(_encode(choice)) for choice in reply.choices]
    return _encode(msgspec.structs.replace(reply, choices=choices))


def finite(entry: Logprob) -> float:
    return max(_LOWEST_LOGPROB, entry.logprob)


def ranked(positions: PromptLogprobs | None) -> replies.PromptLogprobs | None:
    if positions is None:
        return None
    return [
        None
        if position is None
        else {
            token: replies.RankedLogprob(finite(entry), entry.rank, entry.decoded_token)
            for token, entry in position.items()
        }
        for position in positions
    ]


class OpenAIWriter(Writer):
    """A subclass supplies `_chunk`, `whole` and `events`."""

    def __init__(self, service: Service, wire: GenerationRequest, label: str) -> None:
        settings = service.settings
        options = wire.stream_options or StreamOptions()
        self._llm = service.llm
        self._id = label
        self._created = int(time.time())
        self._model = service.model_names[0]
        self._fingerprint = service.llm.info.fingerprint
        self._ends_with_usage = options.include_usage or settings.enable_force_include_usage
        self._has_running_usage = settings.enable_force_include_usage or (
            options.include_usage and options.continuous_usage_stats
        )
        self._has_cache_details = settings.enable_prompt_tokens_details
        self._has_token_ids = bool(wire.return_token_ids)
        self._names_tokens_by_id = service.llm.args.skip_tokenizer_init or (
            settings.return_tokens_as_token_ids
            if wire.return_tokens_as_token_ids is None
            else wire.return_tokens_as_token_ids
        )

    def end(self, tally: Tally) -> bytes:
        if not self._ends_with_usage:
            return _DONE
        return event(self._chunk([], self._usage(tally))) + _DONE

    def fail(self, error: ApiError) -> bytes:
        return event(OPENAI_ERRORS.describe(error)) + _DONE

    @abstractmethod
    def _chunk(self, choices: list[Any], usage: replies.Usage | None) -> object: ...

    def _running_usage(self, tally: Tally) -> replies.Usage | None:
        return self._usage(tally) if self._has_running_usage else None

    def _usage(self, tally: Tally) -> replies.Usage:
        total = tally.prompt_tokens + tally.completion_tokens
        usage = replies.Usage(tally.prompt_tokens, tally.completion_tokens, total)
        if self._has_cache_details:
            usage.prompt_tokens_details = replies.PromptTokensDetails(tally.cached_tokens)
        if tally.reasoning_tokens is not None:
            details = replies.CompletionTokensDetails(tally.reasoning_tokens)
            usage.completion_tokens_details = details
        return usage

    def _token_name(self, token: int) -> str:
        if self._names_tokens_by_id:
            return f"token_id:{token}"
        return self._llm.get_tokenizer().token_text(token)
