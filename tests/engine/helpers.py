"""Requests for the fake runner."""

import random

from tests.sim.fakes import VOCAB_SIZE
from tokenmill.engine.request import PreparedRequest, Prompt
from tokenmill.engine.step import Sampling


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def prepared(prompt, max_tokens=1, **fields):
    fields.setdefault("sampling", Sampling(temperature=1.0))
    return PreparedRequest("label", Prompt(prompt), max_tokens, **fields)


def lengths(request):
    return [len(answer.token_ids) for answer in request.recipient]


def is_done(request):
    return all(answer.finish_reason for answer in request.recipient)
