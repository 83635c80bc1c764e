"""A request's memory is bounded whatever the product of its fields, and its failure is its own."""

import copy
import dataclasses
import gc
import pickle
import pkgutil
import tracemalloc

import pytest

from tests.api.helpers import (
    Wrapped,
    answer,
    generate_one,
    greedy,
    in_a_loop,
    invalid,
    last,
    random_ids,
    read,
)
from tokenmill import AsyncLLM, EngineArgs, SamplingParams
from tokenmill.api.prepare import RequestOptions, Submission
from tokenmill.api.size_limit import TOKEN_BYTES, logprob_bytes
from tokenmill.api.tasks.generate import ChoiceCollector, Generate
from tokenmill.exceptions import GenerationError, PromptTooLongError, RequestFailedError
from tokenmill.logprobs import FlatLogprobs
from tokenmill.sampling_params import RequestOutputKind

DELTA, FINAL_ONLY = RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY


def test_flat_logprobs_read_as_the_lists_do(llm):
    params = greedy(40, logprobs=3, prompt_logprobs=2, ignore_eos=True)
    listed = generate_one(llm, random_ids(9), params)
    flat = generate_one(llm, random_ids(9), dataclasses.replace(params, flat_logprobs=True))
    assert answer(flat) == answer(listed)
    packed, plain = flat.prompt_logprobs, listed.prompt_logprobs
    assert isinstance(packed, FlatLogprobs) and isinstance(flat.outputs[0].logprobs, FlatLogprobs)
    assert (packed[0], packed[-1], packed[2:7:2]) == (None, plain[-1], plain[2:7:2])
    assert list(packed[3]) == list(plain[3]) and packed != plain[1:]
    start = packed.start_indices[4]
    assert packed.end_indices[4] == start + 3 and packed.token_ids[start] == random_ids(9)[4]
    assert packed.decoded_tokens[start] == plain[4][packed.token_ids[start]].decoded_token
    assert pickle.loads(pickle.dumps(packed)) == copy.deepcopy(packed) == plain


def test_an_output_takes_about_what_it_is_charged(llm):
    params = SamplingParams(n=8, logprobs=20, prompt_logprobs=20, max_tokens=50, flat_logprobs=True)
    tracemalloc.start()
    try:
        output = generate_one(llm, random_ids(400), params)
        num_tokens = 400 + sum(len(choice.token_ids) for choice in output.outputs)
        gc.collect()
        with_output, _ = tracemalloc.get_traced_memory()
        del output
        gc.collect()
        num_held = with_output - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    # An array keeps a sixteenth in reserve, and a choice has a few objects of its own.
    assert num_held == pytest.approx(num_tokens * (TOKEN_BYTES + logprob_bytes(20)), rel=0.1)


@pytest.mark.parametrize(
    ("parameter", "fields"),
    [
        ("prompt_logprobs", {"prompt_logprobs": -1}),
        ("max_tokens", {"n": 500, "logprobs": -1}),
        ("max_tokens", {"n": 16_384, "max_tokens": 1000, "ignore_eos": True}),
        (
            "max_tokens",
            {"n": 999, "min_tokens": 999, "max_tokens": None, "logprob_token_ids": range(99)},
        ),
    ],
)
def test_a_product_that_is_sure_to_pass_the_limit_is_refused_at_once(make_llm, parameter, fields):
    llm = make_llm(max_logprobs=-1)
    with invalid(parameter, "max_request_bytes"):
        generate_one(llm, random_ids(1000), SamplingParams(**fields))
    assert llm.llm_engine.stats().counters.steps == 0


def test_long_lists_of_words_and_long_texts_are_refused_early(llm, tokenizer, monkeypatch):
    with invalid("bad_words", "in all"):
        SamplingParams(bad_words=["x" * 4096] * 17)
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer,
        "encode",
        lambda *args, **kwargs: lengths.append(len(ids := encode(*args, **kwargs))) or ids,
    )
    with pytest.raises(PromptTooLongError, match="more than 65536 tokens"):
        generate_one(llm, "1," * 65_000, greedy())
    assert lengths[0] < 130_000


@in_a_loop
async def test_the_prompts_of_one_submit_share_the_limit(make_async_llm):
    llm = make_async_llm(max_request_bytes="10k")
    scoring = greedy(1, prompt_logprobs=1, logprobs=1, output_kind=FINAL_ONLY)
    submissions = [Submission(random_ids(50), scoring, RequestOptions())] * 3
    with invalid("prompt_logprobs", "max_request_bytes"):
        await llm.submit(Generate, submissions)
    streams = await llm.submit(Generate, submissions[:2]) + await llm.open_many(
        [random_ids(50)] * 3, scoring, "id"
    )
    assert [len((await last(stream)).prompt_logprobs) for stream in streams] == [50] * 5


@in_a_loop
async def test_a_generous_max_tokens_fails_only_the_request_that_gets_there(make_async_llm):
    llm = make_async_llm(max_request_bytes=60 * TOKEN_BYTES)
    never_ends = {"logit_bias": {5: 100}, "stop_token_ids": [6]}
    short = await llm.open([5], greedy(None, logit_bias={2: 100}), "id")
    long = await llm.open([5], greedy(None, **never_ends), "id")
    with invalid("max_tokens", "max_request_bytes"):
        await read(long)
    assert (await last(short)).outputs[0].finish_reason == "stop"


def test_a_stream_that_is_read_may_go_on_past_the_limit(make_llm):
    engine = make_llm(max_request_bytes=20 * TOKEN_BYTES, speculation=False).llm_engine
    for kind in RequestOutputKind:
        engine.add_request(kind.name, [5], greedy(50, logit_bias={5: 100}, output_kind=kind))
    reasons = {}
    while engine.has_unfinished_requests():
        reasons |= {each.request_id: each.outputs[0].finish_reason for each in engine.step()}
    assert reasons == {"DELTA": "length", "CUMULATIVE": "error", "FINAL_ONLY": "error"}


@pytest.fixture
def no_memory_for_logprobs(monkeypatch):
    def fail(*arguments):
        raise MemoryError("secret")

    monkeypatch.setattr(ChoiceCollector, "_add_position", fail)


def test_no_memory_for_one_output_spares_the_rest_of_a_batch(llm, no_memory_for_logprobs, caplog):
    alone = generate_one(llm, "Hi", greedy(40))
    params = [SamplingParams(n=2, logprobs=1, max_tokens=None, ignore_eos=True), greedy(40)]
    failed, spared = llm.generate(["Hi", "Hi"], params, use_tqdm=False)
    assert [choice.finish_reason for choice in failed.outputs] == ["error"] * 2
    assert answer(spared) == answer(alone) and caplog.text.count("MemoryError: secret") == 1


@in_a_loop
async def test_no_memory_for_one_stream_spares_the_others(make_async_llm, no_memory_for_logprobs):
    llm = make_async_llm()
    params = [greedy(None, logprobs=1, ignore_eos=True), greedy(40, ignore_eos=True)]
    failing, spared = await llm.open_many(["Hi", "Hi"], params, "id")
    assert len((await last(spared)).outputs[0].token_ids) == 40
    with pytest.raises(RequestFailedError, match="not enough memory"):
        await read(failing)
    await llm.check_health()


class NoMemoryFor(Wrapped):
    """Fails every step that has a prompt which starts with `token`."""

    def run(self, step):
        if any(chunk.tokens[0] == self.token for chunk in step.chunks):
            raise MemoryError("secret")
        return super().run(step)


@in_a_loop
async def test_a_failure_in_the_engine_is_logged_once_and_reported(make_llm, tiny_loaded, caplog):
    runner, params = NoMemoryFor(tiny_loaded.runner, token=9), SamplingParams(n=3, ignore_eos=True)
    outputs = make_llm(runner).generate([[9], [5]], params, use_tqdm=False)
    reasons = [{choice.finish_reason for choice in output.outputs} for output in outputs]
    assert reasons == [{"error"}, {"length"}] and caplog.text.count("MemoryError: secret") == 1

    llm = AsyncLLM(EngineArgs("tiny"), dataclasses.replace(tiny_loaded, runner=runner))
    failing, spared = await llm.open_many([[9], [5]], params, "id")
    with pytest.raises(RequestFailedError) as caught:
        await read(failing)
    assert "secret" not in str(caught.value) and (await last(spared)).finished
    llm.shutdown()


def test_no_memory_while_preparing_spares_what_is_queued(llm, tokenizer, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    llm.enqueue([5], greedy())
    monkeypatch.setattr(tokenizer, "encode", fail)
    with pytest.raises(RequestFailedError, match="not enough memory"):
        generate_one(llm, "Hi", greedy())
    assert len(llm.wait_for_completion(use_tqdm=False)) == 1


@pytest.fixture(params=["tokenmill.engine.sequence.Choice", "tokenmill.engine.queue.insort"])
def fail_next_queueing(request, monkeypatch):
    real = pkgutil.resolve_name(request.param)

    def fail(*args, **kwargs):
        monkeypatch.setattr(request.param, real)
        raise MemoryError

    return lambda: monkeypatch.setattr(request.param, fail)


def test_a_request_that_cannot_be_queued_fails_alone_in_a_batch(llm, fail_next_queueing):
    params = SamplingParams(n=2, seed=1, max_tokens=3)
    alone = generate_one(llm, "Two", params)
    fail_next_queueing()
    failed, spared = llm.generate(["One", "Two"], params, use_tqdm=False)
    assert [choice.finish_reason for choice in failed.outputs] == ["error", "error"]
    assert answer(spared) == answer(alone)
    fail_next_queueing()
    assert generate_one(llm, "One", greedy()).outputs[0].finish_reason == "error"
    assert not any(llm.ledger())


@in_a_loop
async def test_a_request_that_cannot_be_queued_spares_the_engine(
    make_async_llm, fail_next_queueing
):
    llm = make_async_llm()
    fail_next_queueing()
    with pytest.raises(GenerationError, match="not enough memory"):
        await last(llm.generate("One", greedy(), "failed"))
    assert (await last(llm.generate("Two", greedy(2), "next"))).finished
    assert llm.is_running and not any(llm.ledger())


def test_a_later_choice_that_cannot_be_queued_still_ends(make_llm, monkeypatch):
    def fail(queue, sequence):
        raise MemoryError

    engine = make_llm(max_num_seqs=1).llm_engine
    engine.add_request("wide", "One", SamplingParams(n=3, max_tokens=3))
    monkeypatch.setattr("tokenmill.engine.queue.FairQueue.add", fail)
    (output,) = engine.step()
    assert output.finished and not any(engine.ledger())
    assert [choice.finish_reason for choice in output.outputs] == ["error"] * 3
