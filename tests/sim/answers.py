"""What a request's updates add up to, and what they should: the answer it gets alone."""

import dataclasses
from dataclasses import dataclass, field

from tests.sim.fakes import Clock, mask_function
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.engine import Engine
from tokenmill.engine.request import Request


@dataclass
class Answer:
    """One choice."""

    token_ids: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    stop_reason: object = None

    def add(self, update):
        assert self.finish_reason is None, "one ending: a choice went on after its end"
        self.token_ids += update.token_ids
        self.scores += update.scores
        self.text += update.text
        self.finish_reason, self.stop_reason = update.finish_reason, update.stop_reason


def make_engine(runner, **settings):
    clock = getattr(runner, "clock", Clock())
    return Engine(runner, EngineConfig(**settings), clock, mask_function(runner.vocab_size, clock))


def submit(engine, prepared):
    """Adds a request whose recipient is the list of its answers."""
    request = Request(prepared, [Answer() for _ in range(prepared.n)])
    engine.add(request)
    return request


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


def run_alone(runner, prepared, seed):
    """One choice with nothing that could go wrong: no cache, no draft, no fork, no company."""
    engine = make_engine(runner, enable_prefix_caching=False)
    request = submit(engine, dataclasses.replace(prepared, n=1, seed=seed, update_interval=1))
    drain(engine)
    return request
