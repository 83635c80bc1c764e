"""Turns a caller's prompts and parameters into requests that cannot make a step fail.

All the slow work of a request is here: tokenising, and compiling its grammar. It touches no
engine state, so it may run on any thread.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tokenmill.api.collector import Collector
from tokenmill.api.loading import LoadedModel
from tokenmill.api.prompts import Prompt, Tokenization, read_prompt, require_tokenizer
from tokenmill.config import EngineArgs
from tokenmill.engine.request import Bans, Matcher, PreparedRequest
from tokenmill.engine.step import Sampling
from tokenmill.sampling_params import (
    MAX_BAD_WORDS,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from tokenmill.text.tokenizer.detokenizer import Detokenizer
from tokenmill.utils import checks

_JSON_OPTIONS = ("disable_any_whitespace", "disable_additional_properties")


@dataclasses.dataclass(frozen=True, slots=True)
class Order:
    """One request as the caller gave it, unchecked."""

    prompt: object
    params: object
    label: object
    priority: object = 0


def snapshot(given: object) -> object:
    """A quick copy of a prompt or of params, and of the lists and dicts directly in them."""
    if isinstance(given, SamplingParams):
        own = copy.copy(given)
        vars(own).update({name: snapshot(value) for name, value in vars(given).items()})
        return own
    if isinstance(given, dict) and "prompt_token_ids" in given:
        return given | {"prompt_token_ids": snapshot(given["prompt_token_ids"])}
    return copy.copy(given) if isinstance(given, list | dict | StructuredOutputsParams) else given


def bulk(given: object) -> int:
    """About how many characters and ids there are to read in an unchecked prompt or params."""
    if isinstance(given, SamplingParams):
        words = given.bad_words if isinstance(given.bad_words, list) else []
        parts = [*vars(given).values(), *words[:MAX_BAD_WORDS]]
    elif isinstance(given, Mapping):
        parts = [given.get("prompt"), given.get("prompt_token_ids")]
    else:
        parts = [given]
    return sum(len(part) for part in parts if isinstance(part, str | list | tuple | dict))


class Preparer:
    def __init__(self, args: EngineArgs, model: LoadedModel) -> None:
        self._args = args
        self._model = model
        self._vocab_size = model.config.vocab_size

    def prepare(
        self,
        orders: Iterable[Order],
        arrival_time: float,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        score_only: bool = False,
        output_kind: RequestOutputKind | None = None,
    ) -> list[tuple[PreparedRequest, Collector]]:
        """All or none. Orders that share their params share the work on them."""
        tokenization = Tokenization.of(tokenization_kwargs)
        requests = []
        last_given: object = self  # Which no order holds.
        for order in orders:
            label = checks.text("request_id", order.label)
            priority = checks.integer("priority", order.priority)
            prompt = read_prompt(self._model, order.prompt, tokenization)
            if order.params is not last_given:
                last_given = order.params
                params = self._own_copy(order.params, output_kind)
                make_spec = self._spec_factory(params)
            prepared = make_spec(
                label=label,
                priority=priority if self._args.scheduling_policy == "priority" else 0,
                prompt_token_ids=prompt.token_ids,
                cache_salt=prompt.cache_salt,
                max_tokens=0 if score_only else self._max_tokens(params, prompt),
                make_detokenizer=self._detokenizer_factory(params, prompt),
                arrival_time=arrival_time,
            )
            tokenizer = self._model.tokenizer if params.detokenize else None
            collector = Collector(
                prepared,
                prompt.text,
                params.output_kind,
                token_text=None if tokenizer is None else tokenizer.token_text,
                keeps_metrics=not self._args.disable_log_stats,
            )
            requests.append((prepared, collector))
        return requests

    def _own_copy(self, given: object, kind: RequestOutputKind | None) -> SamplingParams:
        if not isinstance(given, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", given)
        params = dataclasses.replace(given, output_kind=kind or given.output_kind)  # Checks again.
        for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
            checks.token_ids(name, list(getattr(params, name) or ()), self._vocab_size)
        if params.stop:
            require_tokenizer(self._model, "stop")
        constraint = params.structured_outputs
        if constraint is not None and constraint.structural_tag is None:
            params.stop = []  # The whole text is one value, and any cut could make it invalid.
        return params

    def _spec_factory(self, params: SamplingParams) -> Callable[..., PreparedRequest]:
        eos_ids = self._model.config.eos_token_ids
        constraint = params.structured_outputs
        num_scored = self._num_logprobs("prompt_logprobs", params.prompt_logprobs)
        interval = params.stream_interval or self._args.stream_interval
        is_final_only = params.output_kind is RequestOutputKind.FINAL_ONLY
        return functools.partial(
            PreparedRequest,
            n=params.n,
            sampling=self._sampling(params),
            seed=params.seed,
            prompt_scoring=None if num_scored is None else Sampling(num_logprobs=num_scored),
            reads_cache=not params.skip_reading_prefix_cache,
            min_tokens=params.min_tokens,
            bans=self._bans(params),
            # After a grammar's end only EOS may be drawn, so it cannot be ignored.
            eos_ids=frozenset(() if params.ignore_eos and constraint is None else eos_ids),
            main_eos_id=eos_ids[0] if eos_ids else None,
            stop_ids=frozenset(params.stop_token_ids or ()),
            shows_stop_token=params.include_stop_str_in_output,
            matcher=None if constraint is None else self._compile(constraint),
            update_interval=None
            if params.output_kind is RequestOutputKind.FINAL_ONLY
            else interval,
        )

    def _sampling(self, params: SamplingParams) -> Sampling:
        num_logprobs = self._num_logprobs("logprobs", params.logprobs)
        if params.logprob_token_ids:
            num_logprobs = len(params.logprob_token_ids)
        return Sampling(
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=tuple((params.logit_bias or {}).items()),
            allowed_token_ids=params.allowed_token_ids and sorted(set(params.allowed_token_ids)),
            num_logprobs=num_logprobs,
            logprob_token_ids=params.logprob_token_ids or None,
            logprobs_mode=self._args.logprobs_mode,
        )

    def _num_logprobs(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        wanted = self._vocab_size if count == -1 else count
        if 0 <= self._args.max_logprobs < wanted:
            checks.refuse(name, f"from 0 to max_logprobs ({self._args.max_logprobs})", count)
        return min(wanted, self._vocab_size)

    def _max_tokens(self, params: SamplingParams, prompt: Prompt) -> int:
        room = self._model.config.max_model_len - len(prompt.token_ids)
        cap = (self._args.override_generation_config or {}).get("max_new_tokens")
        return min(room, params.max_tokens or room, cap or room)

    def _bans(self, params: SamplingParams) -> Bans | None:
        if not (params.min_tokens or params.bad_words):
            return None
        always: set[int] = set()
        phrases: dict[int, list[tuple[list[int], int]]] = {}
        for *start, last in self._spellings(params.bad_words or ()):
            if start:
                phrases.setdefault(start[-1], []).append((start, last))
            else:
                always.add(last)
        early = {*self._model.config.eos_token_ids, *(params.stop_token_ids or ())}
        return Bans(tuple(always), tuple(early), phrases)

    def _spellings(self, words: Sequence[str]) -> set[tuple[int, ...]]:
        """The tokens of each word, with and without a space before it."""
        spellings = set()
        for word in words:
            tokenizer = require_tokenizer(self._model, "bad_words")
            for text in (word.lstrip(), " " + word.lstrip()) if word.strip() else (word,):
                ids = tokenizer.encode(text, add_special_tokens=False)
                if ids and max(ids) < self._vocab_size:  # Else it cannot be drawn anyway.
                    spellings.add(tuple(ids))
        return spellings

    def _detokenizer_factory(
        self, params: SamplingParams, prompt: Prompt
    ) -> Callable[[], Detokenizer] | None:
        if self._model.tokenizer is None or not params.detokenize:
            return None
        return functools.partial(
            Detokenizer,
            self._model.tokenizer,
            prompt.token_ids,
            params.stop or (),
            params.include_stop_str_in_output,
            params.skip_special_tokens,
            params.spaces_between_special_tokens,
        )

    def _compile(self, constraint: StructuredOutputsParams) -> Matcher:
        require_tokenizer(self._model, "structured_outputs")
        assert self._model.grammars is not None
        fields = {
            field.name: getattr(constraint, field.name)
            for field in dataclasses.fields(StructuredOutputsParams)
        }
        for name in _JSON_OPTIONS:
            fields[name] = fields[name] or (self._args.structured_outputs_config or {}).get(name)
        return self._model.grammars.compile(**fields)
