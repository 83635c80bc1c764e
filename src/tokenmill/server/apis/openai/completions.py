"""POST /v1/completions."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.inputs import PromptType, TextPrompt, TokensPrompt
from tokenmill.logprobs import Logprob
from tokenmill.server.apis.openai import translate
from tokenmill.server.apis.openai.constraint import constraint_of
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.apis.openai.replies import (
    Completion,
    CompletionChoice,
    CompletionLogprobs,
    Usage,
)
from tokenmill.server.apis.openai.requests import CompletionRequest
from tokenmill.server.apis.openai.writer import OpenAIWriter, event, finite, ranked, whole_body
from tokenmill.server.errors import renaming
from tokenmill.server.http.endpoint import Headers, JsonEndpoint
from tokenmill.server.jobs.job import Advance, Job, Prompt, Tally
from tokenmill.server.jobs.sampling import sampling_params
from tokenmill.server.limits import MAX_CHOICES, MAX_ECHOING_N, MAX_PROMPTS
from tokenmill.server.service import Service
from tokenmill.utils import checks

_DEFAULT_MAX_TOKENS = 16


def _job(service: Service, wire: CompletionRequest, headers: Headers) -> Job:
    service.check_model(wire.model)
    translate.check_shared(wire)
    for name in ("suffix", "prompt_embeds"):
        if getattr(wire, name):
            raise UnsupportedError(f"{name} is not supported.", parameter=name)
    prompts = _prompts(wire)
    _check_size(wire, len(prompts))

    score_only = wire.max_tokens == 0 and bool(wire.echo)
    default_max_tokens = min(_DEFAULT_MAX_TOKENS, service.llm.model_config.max_model_len)
    fields = translate.sampling_fields(wire)
    fields["max_tokens"] = default_max_tokens if wire.max_tokens is None else wire.max_tokens
    fields["logprobs"] = wire.logprobs
    if score_only:
        fields["max_tokens"] = 1
    constraint, wire_names = constraint_of(wire)
    if wire.echo and wire.prompt_logprobs is None:
        fields["prompt_logprobs"] = wire.logprobs
        wire_names |= {"prompt_logprobs": "logprobs"}
    with renaming(wire_names):
        params = sampling_params(
            service, fields, is_streamed=bool(wire.stream), constraint=constraint
        )

    label = translate.label_of("cmpl-", wire, headers)
    return Job(
        label=label,
        prompts=prompts,
        params=params,
        writer=_CompletionWriter(service, wire, label),
        priority=translate.priority_of(wire, headers),
        score_only=score_only,
        tokenization=translate.tokenization_of(wire, add_special_tokens=True),
        wire_names=wire_names,
    )


def _prompts(wire: CompletionRequest) -> list[PromptType]:
    given = [wire.prompt] if isinstance(wire.prompt, str) else wire.prompt
    kinds = {type(item) for item in given}
    if len(kinds) != 1:
        message = "prompt must be a text, a list of token ids, or a list of one of the two."
        raise VLLMValidationError(message, parameter="prompt")
    prompts = cast(list[str] | list[list[int]], [given] if kinds == {int} else given)
    if len(prompts) > MAX_PROMPTS:
        message = f"prompt holds {len(prompts)} prompts; the limit is {MAX_PROMPTS}."
        raise VLLMValidationError(message, parameter="prompt")
    return [
        TextPrompt(prompt=prompt, cache_salt=wire.cache_salt)
        if isinstance(prompt, str)
        else TokensPrompt(prompt_token_ids=prompt, cache_salt=wire.cache_salt)
        for prompt in prompts
    ]


def _check_size(wire: CompletionRequest, num_prompts: int) -> None:
    n = wire.n or 1
    if n * num_prompts > MAX_CHOICES:
        checks.refuse("n", f"such that n times the number of prompts is at most {MAX_CHOICES}", n)
    repeats_prompt = wire.echo or wire.return_token_ids or wire.prompt_logprobs is not None
    if repeats_prompt and n > MAX_ECHOING_N:
        checks.refuse("n", f"at most {MAX_ECHOING_N} when every choice repeats the prompt", n)


class _CompletionWriter(OpenAIWriter):
    def __init__(self, service: Service, wire: CompletionRequest, label: str) -> None:
        super().__init__(service, wire, label)
        self._echoes = bool(wire.echo)
        self._may_truncate = wire.truncate_prompt_tokens is not None
        self._has_logprobs = wire.logprobs is not None or wire.logprob_token_ids is not None
        self._has_prompt_logprobs = wire.prompt_logprobs is not None
        self._text_offsets: Counter[int] = Counter()  # By choice.

    def whole(self, choices: list[Advance], tally: Tally) -> bytes:
        return whole_body(self._chunk(list(map(self._choice, choices)), self._usage(tally)))

    def events(self, advance: Advance, tally: Tally) -> bytes:
        return event(self._chunk([self._choice(advance)], self._running_usage(tally)))

    def _chunk(self, choices: list[Any], usage: Usage | None) -> Completion:
        return Completion(
            self._id,
            "text_completion",
            self._created,
            self._model,
            self._fingerprint,
            choices,
            usage,
        )

    def _choice(self, advance: Advance) -> CompletionChoice:
        prompt = advance.prompt
        echoes = self._echoes and advance.is_first
        choice = CompletionChoice(
            advance.index,
            self._echo(prompt) + advance.text if echoes else advance.text,
            None,
            advance.finish_reason,
            advance.stop_reason,
        )
        if self._has_logprobs:
            positions: list[tuple[int, dict[int, Logprob] | None]] = []
            if echoes and prompt.logprobs is not None:
                positions += zip(prompt.token_ids, prompt.logprobs, strict=True)
            positions += zip(advance.token_ids, advance.logprobs or (), strict=True)
            choice.logprobs = self._logprobs(advance.index, positions)
        if self._has_token_ids:
            choice.token_ids = advance.token_ids
            choice.prompt_token_ids = prompt.token_ids if advance.is_first else None
        if self._has_prompt_logprobs and advance.is_first:
            choice.prompt_logprobs = ranked(prompt.logprobs)
        return choice

    def _echo(self, prompt: Prompt) -> str:
        if prompt.text is not None and not self._may_truncate:
            return prompt.text
        if self._llm.args.skip_tokenizer_init:
            return ""
        return self._llm.get_tokenizer().decode(prompt.token_ids)

    def _logprobs(
        self, index: int, positions: Iterable[tuple[int, dict[int, Logprob] | None]]
    ) -> CompletionLogprobs:
        lists = CompletionLogprobs([], [], [], [])
        for token, position in positions:
            name = self._token_name(token)
            lists.tokens.append(name)
            lists.token_logprobs.append(None if position is None else finite(position[token]))
            lists.top_logprobs.append(None if position is None else self._by_name(position))
            lists.text_offset.append(self._text_offsets[index])
            self._text_offsets[index] += len(name)
        return lists

    def _by_name(self, position: dict[int, Logprob]) -> dict[str, float]:
        """Tokens can share a text. The best stays, as evaluators look for the maximum here."""
        best: dict[str, float] = {}
        for token, entry in position.items():
            name, logprob = self._token_name(token), finite(entry)
            best[name] = max(logprob, best.get(name, logprob))
        return best


COMPLETIONS = JsonEndpoint(
    path="/v1/completions",
    summary="Continue one or more prompts",
    takes=CompletionRequest,
    handler=_job,
    gives=Completion,
    streams=Completion,
    errors=OPENAI_ERRORS,
)
