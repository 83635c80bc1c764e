"""Turns submissions into requests that cannot make a step fail.

All the slow work of a request is here: tokenising, and compiling its grammar. It touches no
engine state, so it may run on any thread.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenmill.api.budget import TOKEN_BYTES, Budget, logprob_bytes
from tokenmill.api.collector import Collector
from tokenmill.api.failures import naming_prompt
from tokenmill.api.prompts import Tokenization, TokenizedPrompt, read_prompt, require_tokenizer
from tokenmill.config import EngineArgs
from tokenmill.engine.request import Matcher, PreparedRequest
from tokenmill.engine.step import Sampling
from tokenmill.engine.token_rules import Bans, Phrases, TokenRules
from tokenmill.inputs import PromptType
from tokenmill.loading import LoadedModel
from tokenmill.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tokenmill.text.tokenizer.detokenizer import Detokenizer, StopFinder
from tokenmill.text.tokenizer.stops import StopCutter, StopStrings
from tokenmill.utils import checks
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.token_ids import packed

_TOKEN_ID_FIELDS = ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias")
_LOGPROBS_INTERVAL = 32  # Tokens whose logprobs may wait in the engine before they are packed.


@dataclasses.dataclass(kw_only=True, slots=True)
class RequestOptions:
    """What a request asks for beside its prompt and its `SamplingParams`."""

    label: str = ""  # The caller's id. It is never a key: two requests may share it.
    priority: int = 0
    tokenization: Tokenization = dataclasses.field(default_factory=Tokenization)
    lora: object = None  # A LoRARequest, or an adapter that is loaded already.


@dataclasses.dataclass(frozen=True, slots=True)
class Submission:
    """One prompt, and all that is asked of it. Whoever submits it must leave its parts alone."""

    prompt: PromptType
    params: SamplingParams
    options: RequestOptions
    score_only: bool = False  # No token is generated.


class _SharedParts(NamedTuple):
    """What depends on the params alone, and so serves every prompt and choice that has them."""

    make_request: Callable[..., PreparedRequest]
    stops: StopStrings


class Preparer:
    def __init__(self, args: EngineArgs, model: LoadedModel) -> None:
        self._args = args
        self._model = model
        self._vocab_size = model.config.vocab_size
        self._rules = model.config.rules
        self._token_rules = self._rules.token_rules(self._vocab_size, model.config.eos_token_ids)

    def prepare(
        self, submissions: Sequence[Submission], arrival_time: float, *, as_one: bool = False
    ) -> list[Collector]:
        """All or none. Submissions that share their params share the work on them.

        With `as_one` they share one budget of memory too, as the prompts of an HTTP request do.
        """
        self._model.config.require_task("generate")
        shared_budget = self.new_budget() if as_one else None
        params_differ = any(each.params is not submissions[0].params for each in submissions)
        shared: dict[int, _SharedParts] = {}
        find_adapter = self._model.adapters.finder()
        collectors = []
        for index, submission in enumerate(submissions):
            check_cancelled()
            params, options = submission.params, submission.options
            with naming_prompt(index, len(submissions) > 1):
                prompt = read_prompt(self._model, submission.prompt, options.tokenization)
            if id(params) not in shared:
                with naming_prompt(index, params_differ):
                    shared[id(params)] = _SharedParts(
                        self._request_factory(params), self._stops(params)
                    )
            make_request, stops = shared[id(params)]
            with naming_prompt(index, len(submissions) > 1):
                lora = find_adapter(options.lora)
            token_ids = packed(prompt.token_ids)
            prepared = make_request(
                adapter=lora.adapter if lora else None,
                label=options.label,
                priority=options.priority if self._args.scheduling_policy == "priority" else 0,
                prompt_token_ids=token_ids,
                cache_salt=prompt.cache_salt,
                rules=self._rules_for(params, len(token_ids)),
                max_tokens=0 if submission.score_only else self._max_tokens(params, prompt),
                make_detokenizer=self._detokenizer_factory(params, token_ids, stops),
                arrival_time=arrival_time,
            )
            budget = shared_budget or self.new_budget()
            with naming_prompt(index, len(submissions) > 1 and not as_one):
                _charge_prompt(budget, prepared)
                budget.promise(_least_output_bytes(prepared, params), "max_tokens")
            collectors.append(self.collector(prepared, prompt.text, params, budget))
            collectors[-1].lora_request = lora.request if lora else None
        return collectors

    def new_budget(self) -> Budget:
        return Budget(int(self._args.max_request_bytes))

    def collector(
        self,
        prepared: PreparedRequest,
        prompt: str | None,
        params: SamplingParams,
        budget: Budget,
    ) -> Collector:
        tokenizer = self._model.tokenizer if params.detokenize else None
        return Collector(
            prepared,
            prompt,
            params,
            budget,
            token_text=None if tokenizer is None else tokenizer.token_text,
            keeps_metrics=not self._args.disable_log_stats,
        )

    def _request_factory(self, params: SamplingParams) -> Callable[..., PreparedRequest]:
        for name in _TOKEN_ID_FIELDS:
            checks.token_ids(name, list(getattr(params, name) or ()), self._vocab_size)
        eos_ids = self._model.config.eos_token_ids
        constraint = params.structured_outputs
        num_scored = self._num_logprobs("prompt_logprobs", params.prompt_logprobs)
        sampling = self._sampling(params)
        make_request = functools.partial(
            PreparedRequest,
            n=params.n,
            sampling=sampling,
            seed=params.seed,
            prompt_scoring=None if num_scored is None else Sampling(num_logprobs=num_scored),
            reads_cache=not params.skip_reading_prefix_cache,
            min_tokens=params.min_tokens,
            bans=self._bans(params),
            eos_ids=frozenset(() if params.ignore_eos and constraint is None else eos_ids),
            repeats_eos=params.ignore_eos and constraint is not None,
            main_eos_id=eos_ids[0] if eos_ids else None,
            stop_ids=frozenset(params.stop_token_ids or ()),
            shows_stop_token=params.include_stop_str_in_output,
            matcher=None if constraint is None else self._compile(constraint),
            update_interval=self._update_interval(params, sampling),
        )
        if constraint is None or not self._stop_strings(params):
            return make_request
        cut = functools.partial(self._stop_cutter.cut, keeps_stop=params.include_stop_str_in_output)
        return functools.partial(make_request, cut_at_stop=cut)

    @functools.cached_property
    def _stop_cutter(self) -> StopCutter:
        return StopCutter(require_tokenizer(self._model, "stop"))

    def _update_interval(self, params: SamplingParams, sampling: Sampling) -> int | None:
        if params.output_kind is not RequestOutputKind.FINAL_ONLY:
            return params.stream_interval or self._args.stream_interval
        return None if sampling.num_logprobs is None else _LOGPROBS_INTERVAL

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

    def _max_tokens(self, params: SamplingParams, prompt: TokenizedPrompt) -> int:
        room = self._model.config.max_model_len - len(prompt.token_ids)
        # A prompt that is past the model's `max_length` leaves it nothing to limit.
        usual = max(self._rules.max_length - len(prompt.token_ids), 0) or room
        wanted = params.max_tokens or max(usual, params.min_tokens)
        return min(room, wanted, self._args.max_new_tokens or room)

    def _rules_for(self, params: SamplingParams, prompt_length: int) -> TokenRules | None:
        if self._token_rules is None:
            return None
        # The model's least length gives way to the request's own word on where it may end.
        has_own = params.min_tokens or params.structured_outputs is not None
        min_length = 0 if has_own else self._rules.least_length(prompt_length)
        return dataclasses.replace(
            self._token_rules, prompt_length=prompt_length, min_length=min_length
        )

    def _bans(self, params: SamplingParams) -> Bans | None:
        if not (params.min_tokens or params.bad_words):
            return None
        encodings = self._encodings(params.bad_words or ())
        words = Phrases.of((leading, last) for *leading, last in encodings)
        early = {*self._model.config.eos_token_ids, *(params.stop_token_ids or ())}
        return Bans(words.always, tuple(early), words.by_last)

    def _encodings(self, words: Sequence[str]) -> set[tuple[int, ...]]:
        """The tokens of each word, with and without a space before it."""
        encodings = set()
        for word in words:
            tokenizer = require_tokenizer(self._model, "bad_words")
            for text in (word.lstrip(), " " + word.lstrip()) if word.strip() else (word,):
                ids = tokenizer.encode(text, add_special_tokens=False)
                if ids and max(ids) < self._vocab_size:  # Else it cannot be drawn anyway.
                    encodings.add(tuple(ids))
        return encodings

    def _stop_strings(self, params: SamplingParams) -> list[str]:
        """The model's own are like its end tokens."""
        return [*(params.stop or ()), *(() if params.ignore_eos else self._rules.stop_strings)]

    def _stops(self, params: SamplingParams) -> StopStrings:
        if not (stops := self._stop_strings(params)):
            return StopStrings(())
        tokenizer = require_tokenizer(self._model, "stop")
        return StopStrings.for_text_of(tokenizer, stops, params.skip_special_tokens)

    def _detokenizer_factory(
        self, params: SamplingParams, prompt_ids: Sequence[int], stops: StopStrings
    ) -> Callable[[], Detokenizer] | None:
        if self._model.tokenizer is None or not (params.detokenize or stops):
            return None
        return functools.partial(
            Detokenizer if params.detokenize else StopFinder,
            self._model.tokenizer,
            prompt_ids,
            stops,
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
        return self._model.grammars.compile(**fields | self._args.json_options)


def _charge_prompt(budget: Budget, prepared: PreparedRequest) -> None:
    num_tokens, scoring = len(prepared.prompt_token_ids), prepared.prompt_scoring
    budget.charge(num_tokens * TOKEN_BYTES, "prompt")
    if scoring is not None:
        budget.charge(num_tokens * logprob_bytes(scoring.num_logprobs), "prompt_logprobs")


def _least_output_bytes(prepared: PreparedRequest, params: SamplingParams) -> int:
    """What the output is sure to hold at once. A generous `max_tokens` alone refuses nothing."""
    if params.output_kind is RequestOutputKind.DELTA:
        return 0
    may_stop = (prepared.eos_ids and not params.ignore_eos) or prepared.stop_ids or params.stop
    num_tokens = (
        min(prepared.min_tokens + 1, prepared.max_tokens) if may_stop else prepared.max_tokens
    )
    return prepared.n * num_tokens * (TOKEN_BYTES + logprob_bytes(prepared.sampling.num_logprobs))
