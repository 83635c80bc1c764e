"""Beam search, as rounds of one-token requests. The prefix cache holds what the beams share."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.prepare import RequestOptions, Submission
from tokenmill.api.tasks.generate import Generate
from tokenmill.beam_search import BeamSearchOutput, BeamSearchSequence
from tokenmill.engine.request import Matcher, PreparedRequest
from tokenmill.engine.step import Sampling
from tokenmill.exceptions import UnsupportedError
from tokenmill.inputs import PromptType
from tokenmill.logprobs import Logprob
from tokenmill.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

_TopLogprobs = dict[int, Logprob]


class _Beam(NamedTuple):
    sequence: BeamSearchSequence
    matcher: Matcher | None  # Its place in the grammar.


class _Candidate(NamedTuple):
    parent: _Beam
    token: int
    top: _TopLogprobs
    cum_logprob: float

    def sequence(self) -> BeamSearchSequence:
        before = self.parent.sequence
        tokens, logprobs = [*before.tokens, self.token], [*before.logprobs, self.top]
        return BeamSearchSequence(tokens, logprobs, self.cum_logprob)


class _Search:
    """The beams of one prompt. Live beams all have the same length."""

    def __init__(self, root: PreparedRequest, params: BeamSearchParams) -> None:
        self.root = root
        self.beams = [_Beam(BeamSearchSequence(list(root.prompt.token_ids), []), root.matcher)]
        self.ended: list[BeamSearchSequence] = []  # The best so far, and best first.
        self._width = params.beam_width
        self._length_penalty = params.length_penalty
        self._length = len(root.prompt)
        self._max_length = self._length + root.max_tokens

    def advance(self, tops: Sequence[_TopLogprobs]) -> None:
        """Takes the likeliest next tokens of each beam."""
        candidates = []
        for beam, top in zip(self.beams, tops, strict=True):
            may_end = beam.matcher is None or beam.matcher.is_complete()
            for token, entry in top.items():
                if entry.logprob == -math.inf:  # The grammar rules it out.
                    continue
                candidate = _Candidate(beam, token, top, beam.sequence.cum_logprob + entry.logprob)
                if may_end and token in self.root.eos_ids:
                    self._end_at_eos(candidate.sequence())
                else:
                    candidates.append(candidate)
        best = heapq.nlargest(self._width, candidates, key=lambda each: each.cum_logprob)
        self.beams = [beam for beam in map(_grow, best) if beam is not None]
        self._length += 1
        if self._length == self._max_length:
            for beam in self.beams:
                beam.sequence.finish_reason = "length"
                self.ended.append(beam.sequence)
            self.beams = []
        self.ended = heapq.nlargest(self._width, self.ended, key=self._score)
        if self.beams and not self._can_improve():
            self.beams = []

    def _end_at_eos(self, sequence: BeamSearchSequence) -> None:
        sequence.finish_reason = "stop"
        if sequence.tokens[-1] != self.root.main_eos_id:
            sequence.stop_reason = sequence.tokens[-1]
        self.ended.append(sequence)

    def _score(self, sequence: BeamSearchSequence) -> float:
        length = len(sequence.tokens) - (sequence.finish_reason == "stop")
        return sequence.cum_logprob / math.pow(length, self._length_penalty)

    def _can_improve(self) -> bool:
        """A sum of logprobs only falls, so the best beam's sum bounds every later score."""
        if len(self.ended) < self._width:
            return True
        length = self._max_length if self._length_penalty > 0 else self._length
        bound = self.beams[0].sequence.cum_logprob / math.pow(length, self._length_penalty)
        return bound > self._score(self.ended[-1])


def beam_search(
    engine: LLMEngine,
    prompts: Sequence[PromptType],
    options: Sequence[RequestOptions],
    params: BeamSearchParams,
    num_at_once: int,
    on_prompt_done: Callable[[int, int], None],
) -> list[BeamSearchOutput]:
    """`on_prompt_done` gets the number of tokens that the prompt had, and that its beams gained."""
    if engine.model_config.rules.stop_strings and not params.ignore_eos:  # Beams have no text yet.
        raise UnsupportedError(
            "Beam search cannot apply this model's stop_strings. Load it with "
            "override_generation_config={'stop_strings': None}.",
            parameter="params",
        )
    if params.ignore_eos and params.structured_outputs is not None:
        raise UnsupportedError(
            "Beam search cannot ignore_eos under structured_outputs.", parameter="ignore_eos"
        )
    stopping = SamplingParams(
        max_tokens=params.max_tokens,
        ignore_eos=params.ignore_eos,
        structured_outputs=params.structured_outputs,
        output_kind=RequestOutputKind.DELTA,  # Only one token is held at a time.
    )
    submissions = list(map(Submission, prompts, itertools.repeat(stopping), options))
    roots = engine.prepare(Generate, submissions)
    searches = [_Search(root.request.prepared, params) for root in roots]
    # Twice the width, so that enough candidates remain after those that end.
    num_logprobs = min(2 * params.beam_width, engine.model_config.vocab_size)
    # Processed, so that the model's own bans and biases count.
    sampling = Sampling(num_logprobs=num_logprobs, logprobs_mode="processed_logprobs")
    waiting = iter(searches)
    running: list[_Search] = []
    while running := running + list(itertools.islice(waiting, num_at_once - len(running))):
        _run_round(engine, running, sampling)
        for search in running:
            if not search.beams:
                num_generated = sum(len(each.logprobs) for each in search.ended)
                on_prompt_done(len(search.root.prompt), num_generated)
        running = [search for search in running if search.beams]

    if not engine.args.skip_tokenizer_init:
        for sequence in itertools.chain.from_iterable(search.ended for search in searches):
            sequence.text = engine.get_tokenizer().decode(sequence.tokens)
    return [BeamSearchOutput(search.ended) for search in searches]


def _run_round(engine: LLMEngine, searches: list[_Search], sampling: Sampling) -> None:
    requests = [
        dataclasses.replace(
            search.root,
            prompt=dataclasses.replace(search.root.prompt, token_ids=beam.sequence.tokens),
            matcher=beam.matcher,
            max_tokens=1,
            sampling=sampling,
            seed=0,  # Nothing is drawn, so later unseeded requests keep their seeds.
            make_detokenizer=None,
        )
        for search in searches
        for beam in search.beams
    ]
    tops = iter(engine.next_token_logprobs(requests))
    for search in searches:
        search.advance(list(itertools.islice(tops, len(search.beams))))


def _grow(candidate: _Candidate) -> _Beam | None:
    """None if the grammar fails, as it does at one of its limits."""
    matcher = candidate.parent.matcher
    if matcher is not None:
        matcher = matcher.copy()
        if not matcher.accept(candidate.token):
            return None
    return _Beam(candidate.sequence(), matcher)
