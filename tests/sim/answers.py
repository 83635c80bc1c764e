"""What a request's updates add up to, and what they should: the answer it gets alone."""

from dataclasses import dataclass, field

from tests.sim.fakes import Clock, mask_function
from tokenmill.engine.choice import Choice
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.engine import Engine
from tokenmill.engine.request import Request
from tokenmill.engine.step import Chunk, Draw, Step


@dataclass
class Answer:
    """One choice."""

    token_ids: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    stop_reason: object = None
    error: Exception | None = None

    def add(self, update):
        assert self.finish_reason is None, "one ending: a choice went on after its end"
        self.token_ids += update.token_ids
        self.scores += update.scores
        self.text += update.text
        self.finish_reason, self.stop_reason = update.finish_reason, update.stop_reason
        self.error = update.error


def make_engine(runner, draft_model=None, store=None, head=None, **settings):
    clock = getattr(runner, "clock", Clock())
    masks = mask_function(runner.vocab_size, clock)
    return Engine(runner, EngineConfig(**settings), clock, masks, draft_model, store, head)


class AnsweredRequest(Request):
    """Its updates go to `recipient`, which has an answer for each choice."""


def new_request(prepared, **fields):
    request = AnsweredRequest(prepared, **fields)
    request.recipient = [Answer() for _ in range(prepared.n)]
    return request


def submit(engine, prepared):
    (request,) = submit_call(engine, [prepared])
    return request


def submit_call(engine, all_prepared):
    requests = list(map(new_request, all_prepared))
    engine.add(*requests)
    return requests


def deliver(engine):
    for update in engine.take_updates():
        update.request.recipient[update.index].add(update)


def run_until(engine, condition, most_steps=20_000):
    for _ in range(most_steps):
        deliver(engine)
        if condition():
            return
        assert engine.requests, "every request ended before the condition held"
        engine.step()
    raise AssertionError(f"progress: not done after {most_steps} steps")


def drain(engine):
    run_until(engine, lambda: not engine.requests)


def answer_alone(runner, prepared, seed, most_tokens):
    """One choice straight from the runner: no scheduler, cache, draft, fork or company."""
    choice, answer, start = Choice(Request(prepared, seed=seed), 0), Answer(), 0
    if not prepared.max_tokens:
        is_scored = prepared.pooled_positions is None and not prepared.wants_encodings
        choice.finish("length" if is_scored else "stop")
    while choice.finish_reason is None and choice.num_generated < most_tokens:
        draw = choice.draw_after(len(choice.tokens) - 1)
        if choice.matcher is not None:
            draw.mask = choice.matcher.mask(runner.vocab_size)
            if draw.mask is None:
                choice.finish("error")
                break
        (drawn,) = _run(runner, prepared, choice.tokens, start, [draw])
        start = len(choice.tokens)
        choice.accept(drawn)
    answer.add(choice.take_update())
    return answer


def vectors_alone(runner, prepared):
    if prepared.wants_encodings:
        return [span.source.values().tobytes() for span in prepared.prompt.spans]
    if prepared.pooled_positions is None:
        return []
    draws = [Draw(position, prepared.sampling) for position in prepared.pooled_positions]
    return [each.vector for each in _run(runner, prepared, prepared.prompt.token_ids, 0, draws)]


def prompt_scores_alone(runner, prepared):
    prompt, scoring = prepared.prompt.token_ids, prepared.prompt_scoring
    if scoring is None:
        return []
    draws = [Draw(position, scoring, given=token) for position, token in enumerate(prompt[1:])]
    return _run(runner, prepared, prompt, 0, draws)


def _run(runner, prepared, tokens, start, draws):
    tables = runner.tables_for(range(-(-len(tokens) // runner.block_size)))
    chunk = Chunk(tokens, len(prepared.prompt), start, len(tokens), tables, draws)
    chunk.adapter, chunk.pair_start = prepared.adapter, prepared.prompt.pair_start
    for span in prepared.prompt.spans:
        if span.end <= start:
            chunk.rope_shift += span.rope_shift
        else:
            chunk.spans = [*chunk.spans, (span, memoryview(span.source.values()).cast("B"))]
    return runner.run(Step([chunk]))
