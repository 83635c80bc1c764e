"""`LLM.enqueue` with its companions, and the arguments that vLLM's `LLMEngine` loops pass."""

import time

import pytest

from tests.api.helpers import answer, generate_one, greedy, invalid, random_ids
from tokenmill import SamplingParams
from tokenmill.exceptions import VLLMValidationError
from tokenmill.renderers.inputs.preprocess import parse_model_prompt

CONVERSATION = [{"role": "user", "content": "Hi"}]


def test_queued_prompts_come_back_in_order_whatever_runs_between(llm):
    prompts, params = ["Rivers:", "Metals:"], [greedy(9, logprobs=1), greedy(2)]
    expected = llm.generate(prompts, params, use_tqdm=False)
    expected += llm.chat(CONVERSATION, greedy(), use_tqdm=False)

    steps = llm.llm_engine.stats().counters.steps
    ids = llm.enqueue(prompts, params) + llm.enqueue_chat(CONVERSATION, greedy(), priority=[-1])
    assert llm.llm_engine.stats().counters.steps == steps
    assert len(llm.generate("Between", greedy(4), use_tqdm=False)) == 1  # One of them ends here.
    outputs = llm.wait_for_completion(use_tqdm=False)
    assert [output.request_id for output in outputs] == ids
    assert list(map(answer, outputs)) == list(map(answer, expected))
    assert llm.wait_for_completion(use_tqdm=False) == []


def test_an_error_in_one_of_many_prompts_names_its_index_and_queues_none(llm):
    for call in (llm.generate, llm.enqueue):
        with invalid("prompt", "index 2", "empty"):
            call(["a", "b", "", "d"], use_tqdm=False)
        with invalid("logit_bias", "index 1"):
            call(["a", "b"], [greedy(), greedy(logit_bias={10**6: 1})], use_tqdm=False)
        with invalid("priority", "index 1"):
            call(["a", "b"], priority=[0, "high"], use_tqdm=False)
    with invalid("messages[0].role", "index 1"):
        llm.chat([CONVERSATION, [{"content": "no role"}]], use_tqdm=False)
    assert not llm.llm_engine.has_unfinished_requests()

    for prompts, params in [([""], None), (["a", "b"], greedy(logit_bias={10**6: 1}))]:
        with pytest.raises(VLLMValidationError) as caught:
            llm.generate(prompts, params, use_tqdm=False)
        assert "index" not in str(caught.value)


@pytest.mark.parametrize(
    ("mode", "reason"), [("abort", "abort"), ("wait", "length"), ("keep", "length")]
)
def test_a_sleeping_engine_takes_requests_and_computes_nothing(llm, mode, reason):
    engine = llm.llm_engine
    llm.enqueue(random_ids(40), greedy(ignore_eos=True))
    llm.sleep(mode=mode)
    assert engine.is_sleeping() and engine.stats().cached_blocks == 0
    steps = engine.stats().counters.steps
    assert bool(steps) == (mode == "wait")

    llm.enqueue("Hi", greedy(ignore_eos=True))
    with pytest.raises(VLLMValidationError, match="wake_up"):
        llm.wait_for_completion(use_tqdm=False)
    if mode == "keep":
        assert engine.step() == [] and engine.stats().counters.steps == steps
    llm.wake_up(tags=["scheduling"])
    outputs = llm.wait_for_completion(use_tqdm=False)
    assert [output.outputs[0].finish_reason for output in outputs] == [reason, "length"]


def test_a_loop_may_tokenise_first_and_reset_the_cache_midway(make_llm):
    llm, text = make_llm(disable_log_stats=False), "A river runs. " * 10
    engine, params = llm.llm_engine, greedy(ignore_eos=True, logprobs=1)
    expected = generate_one(llm, text, params)
    (rendered,) = engine.renderer.render_cmpl([parse_model_prompt(engine.model_config, text)])
    assert engine.add_request("a", rendered, params, time.time() - 100) == "a"
    engine.add_request("b", expected.prompt_token_ids, params, prompt_text=text)
    outputs = []
    while engine.has_unfinished_requests():
        assert engine.reset_prefix_cache(reset_running_requests=True)
        outputs += [output for output in engine.step() if output.finished]
    assert [(each.prompt, answer(each)) for each in outputs] == [(text, answer(expected))] * 2
    assert outputs[0].metrics.first_token_latency > 100 > outputs[1].metrics.first_token_latency


def test_fields_that_vllm_has_dropped_are_honoured_or_refused(llm):
    output = generate_one(llm, [5, 6, 7, 8], greedy(truncate_prompt_tokens=2, best_of=1))
    assert output.prompt_token_ids == [7, 8]
    with invalid("best_of"):
        SamplingParams(n=2, best_of=4)
