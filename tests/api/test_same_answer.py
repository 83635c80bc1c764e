"""Tokens and logprobs are the same to the bit, however a request is scheduled."""

import dataclasses
import functools

import pytest

from tests.api.helpers import Wrapped, answer, generate_one, greedy, random_ids
from tests.support.real_models import SMOLLM2_135M
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.loading import load_model
from tokenmill.sampling_params import StructuredOutputsParams

STEM = random_ids(110)
LOOPING = {
    "allowed_token_ids": [100, 200],
    "logit_bias": {100: 2.0},
}  # So that drafts hit and miss.
DIGITS = StructuredOutputsParams(regex="[0-9 ]{20}")
REQUESTS = [
    (STEM, greedy(40, logprobs=3)),
    (
        STEM + random_ids(23, seed=1),
        SamplingParams(n=3, seed=5, max_tokens=30, logprobs=2, top_p=0.9),
    ),
    (random_ids(150, seed=2), greedy(12, logprobs=1, prompt_logprobs=1, repetition_penalty=1.3)),
    (
        STEM[:100],
        SamplingParams(seed=9, max_tokens=60, logprobs=1, frequency_penalty=0.02, **LOOPING),
    ),
    (STEM + [100] * 9, greedy(40, logprobs=1, min_tokens=30, **LOOPING)),
    (STEM, SamplingParams(n=2, seed=1, max_tokens=24, logprobs=1, structured_outputs=DIGITS)),
]
PLAIN = {"enable_prefix_caching": False, "speculation": False}


class Bench:
    """One model in one weight format, and the answers that its requests get alone."""

    def __init__(self, name, requests, **options):
        self.requests = requests
        self.load = functools.partial(EngineArgs, name, max_model_len=512, **options)
        self.model = load_model(self.load(threads=2))
        llm = self.llm(**PLAIN)
        self.alone = [answer(generate_one(llm, *request)) for request in requests]

    def llm(self, limits=None, **options):
        model = dataclasses.replace(self.model, runner=Wrapped(self.model.runner, **limits or {}))
        return LLM.from_engine_args(self.load(**options), model)

    def check(self, llm):
        outputs = llm.generate(*zip(*self.requests, strict=True), use_tqdm=False)
        assert [answer(output) for output in outputs] == self.alone
        return llm.llm_engine.stats().counters


@pytest.fixture(scope="module", params=[None, "int8", "int4"], ids=str)
def bench(request, tiny_folder):
    bench = Bench(tiny_folder, REQUESTS, quantization=request.param)
    yield bench
    bench.model.close()


def test_in_a_batch(bench):
    assert bench.check(bench.llm(**PLAIN)).forks == 3


@pytest.mark.parametrize("max_rows", [1, 7, 33])
def test_in_chunks_of_any_size(bench, max_rows):
    bench.check(bench.llm({"max_rows": max_rows}))


@pytest.mark.parametrize("threads", [1, 3])
def test_with_any_number_of_threads(bench, threads):
    model = load_model(bench.load(threads=threads))
    assert model.info.threads == threads
    bench.check(
        LLM.from_engine_args(
            bench.load(), dataclasses.replace(model, grammars=bench.model.grammars)
        )
    )


def test_from_the_cache(bench):
    llm = bench.llm(speculation=False)
    cold = bench.check(llm).prefix_cache_hits
    assert bench.check(llm).prefix_cache_hits > 2 * cold > 0


@pytest.mark.parametrize("caching", [True, False])
def test_after_preemption(bench, caching):
    llm = bench.llm({"num_blocks": 13}, enable_prefix_caching=caching)
    assert bench.check(llm).preemptions > 0


def test_with_speculation(bench):
    counters = bench.check(bench.llm({"free_rows": 32}))
    assert counters.draft_tokens > counters.accepted_draft_tokens > 10


def test_on_a_real_model_with_everything_at_once():
    text = "The miller counts sacks of rye, barley and oats as the wheel turns. " * 7
    requests = [
        (text, greedy(24, logprobs=2)),
        (text + "Then", SamplingParams(n=3, seed=2, max_tokens=24, logprobs=2, ignore_eos=True)),
    ]
    bench = Bench(SMOLLM2_135M, requests)
    counters = bench.check(bench.llm({"num_blocks": 14, "max_rows": 45, "free_rows": 12}))
    assert counters.preemptions and counters.prefix_cache_hits and counters.accepted_draft_tokens
    bench.model.close()
