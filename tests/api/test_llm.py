"""Prompts in, outputs out."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.api.helpers import Wrapped, answer, generate_one, greedy, invalid, random_ids
from tokenmill import SamplingParams, TextPrompt, TokensPrompt
from tokenmill.sampling_params import RequestOutputKind

VOCAB = 49152


def test_every_form_of_a_prompt_gives_the_same_answer(llm, tokenizer):
    text = "The mill by the river"
    ids = tokenizer.encode(text)
    forms = [text, TextPrompt(prompt=text), ids, TokensPrompt(prompt_token_ids=ids), np.array(ids)]
    outputs = llm.generate(forms, greedy(), use_tqdm=False)
    outputs += [generate_one(llm, form, greedy()) for form in forms]
    assert [output.request_id for output in outputs] == [str(index) for index in range(10)]
    assert [output.prompt for output in outputs] == [text, text, None, None, None] * 2
    assert all(each.prompt_token_ids == ids and each.finished for each in outputs)
    assert all(answer(output) == answer(outputs[0]) for output in outputs)
    (choice,) = outputs[0].outputs
    assert text + choice.text == tokenizer.decode(ids + choice.token_ids)
    assert choice.finished() and choice.logprobs is choice.cumulative_logprob is None
    assert llm.generate([], use_tqdm=False) == []


def test_outputs_keep_the_order_of_the_prompts_and_params_are_not_changed(llm):
    params = [greedy(count, ignore_eos=True) for count in (9, 1, 5)]
    outputs = llm.generate(["a", "b", "c"], params, use_tqdm=False, priority=[2, 1, 0])
    assert [(o.prompt, len(o.outputs[0].token_ids)) for o in outputs] == [
        ("a", 9),
        ("b", 1),
        ("c", 5),
    ]
    assert params[0].output_kind is RequestOutputKind.CUMULATIVE


@pytest.mark.parametrize(
    ("prompt", "phrase"),
    [
        ("", "empty"),
        ([], "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([VOCAB], "vocabulary"),
        ([5, -1], "vocabulary"),
        ([2**63], "vocabulary"),
        ([5, 1.5], "integer"),
        ([5, True], "integer"),
        ("cut \ud83c here", "surrogate"),
        ([5] * 2048, "This model's maximum context length is 2048"),
        ("word " * 3000, "This model's maximum context length is 2048"),
        ("word " * 30_000, "This prompt has 150000 characters"),
        (None, "a string, a list of token ids or a dict"),
        (b"bytes", "a string, a list of token ids or a dict"),
        ({"text": "Hi"}, "'prompt' or 'prompt_token_ids'"),
        ({"prompt": 5}, "a string"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_prompt_is_refused_before_any_is_run(make_llm, tiny_loaded, prompt, phrase):
    llm = make_llm(runner := Wrapped(tiny_loaded.runner))
    with invalid("prompt", phrase):
        llm.generate(["good", prompt], use_tqdm=False)
    assert runner.rows_per_step == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop_token_ids", [VOCAB]),
        ("allowed_token_ids", [VOCAB]),
        ("logprob_token_ids", [VOCAB]),
        ("logit_bias", {99999999: 1}),
        ("logprobs", 21),
        ("logprobs", -1),
        ("prompt_logprobs", 1_000_000),
        ("temperature", math.nan),
        ("max_tokens", 0),
    ],
)
def test_params_are_checked_against_the_model_and_again_after_a_change(llm, name, value):
    params = SamplingParams()
    setattr(params, name, value)
    with invalid(name):
        llm.generate("Hi", params, use_tqdm=False)


def test_other_bad_arguments_are_named(llm):
    with invalid("sampling_params", "as long as the prompts"):
        llm.generate(["a", "b"], [SamplingParams()], use_tqdm=False)
    with invalid("sampling_params"):
        llm.generate("a", {"max_tokens": 1}, use_tqdm=False)
    with invalid("priority"):
        llm.generate("a", priority=["high"], use_tqdm=False)
    with invalid("multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}}, use_tqdm=False)
    for salt in (5, "s" * 4097):
        with invalid("cache_salt"):
            llm.generate({"prompt": "a", "cache_salt": salt}, use_tqdm=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-5, "logit_bias": {5: math.inf, 6: 1e300, 7: -math.inf}},
        {"repetition_penalty": 1e-30, "temperature": 0.01},
        {"repetition_penalty": 1e30, "allowed_token_ids": [5], "logit_bias": {5: -math.inf}},
        {"top_k": 2**62, "top_p": 5e-324, "min_p": 1.0, "seed": -(2**63)},
        {"seed": 2**64 - 1, "n": 2, "allowed_token_ids": [2, 5], "min_tokens": 3},
    ],
)
def test_extreme_but_valid_params_give_an_answer(llm, fields):
    output = generate_one(llm, [5, 6, 7], SamplingParams(max_tokens=3, logprobs=2, **fields))
    for choice in output.outputs:
        assert choice.finish_reason in ("length", "stop")
        assert math.isfinite(choice.cumulative_logprob)


@pytest.mark.parametrize(
    ("kwargs", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": -1}, slice(-2047, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncation": True, "max_length": 5}, slice(5)),
    ],
)
def test_a_prompt_can_be_truncated(llm, kwargs, kept):
    ids = random_ids(3000)
    assert (
        generate_one(llm, ids, greedy(1), tokenization_kwargs=kwargs).prompt_token_ids == ids[kept]
    )


def test_a_huge_text_is_cut_before_it_is_tokenised(llm, tokenizer):
    text = "start " + "word " * 3_000_000 + "end"
    output = generate_one(llm, text, greedy(1), tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert tokenizer.decode(output.prompt_token_ids) == " word end"


def test_logprobs_list_the_actual_token_first_and_then_the_best(llm, tokenizer):
    prompt = random_ids(20)
    params = SamplingParams(seed=1, temperature=2, max_tokens=6, logprobs=3, prompt_logprobs=2)
    output = generate_one(llm, prompt, params)
    (choice,) = output.outputs
    assert output.prompt_logprobs[0] is None
    for tokens, positions, count in (
        (choice.token_ids, choice.logprobs, 3),
        (prompt[1:], output.prompt_logprobs[1:], 2),
    ):
        for token, position in zip(tokens, positions, strict=True):
            assert next(iter(position)) == token
            assert position[token].decoded_token == tokenizer.token_text(token)
            ranks = {entry.rank for entry in position.values()}
            assert ranks == {position[token].rank, *range(1, count + 1)}
    total = sum(
        each[token].logprob for token, each in zip(choice.token_ids, choice.logprobs, strict=True)
    )
    assert choice.cumulative_logprob == pytest.approx(total)


def test_a_prompts_logprobs_equal_those_it_had_as_an_answer(llm):
    prompt = random_ids(30)
    (choice,) = generate_one(llm, prompt, greedy(20, logprobs=2)).outputs
    scored = generate_one(llm, prompt + choice.token_ids, greedy(1, prompt_logprobs=2))
    assert scored.prompt_logprobs[30:] == choice.logprobs
    assert scored.num_cached_tokens == 0


def test_chosen_tokens_or_the_whole_vocabulary_can_be_reported(make_llm):
    llm = make_llm(max_logprobs=-1)
    (everything,) = generate_one(llm, "Hi", greedy(1, logprobs=-1)).outputs[0].logprobs
    assert len(everything) == VOCAB
    assert sum(math.exp(entry.logprob) for entry in everything.values()) == pytest.approx(
        1, abs=1e-3
    )
    (chosen,) = generate_one(llm, "Hi", greedy(1, logprob_token_ids=[9, 4])).outputs[0].logprobs
    assert chosen == {token: everything[token] for token in (next(iter(everything)), 9, 4)}


def test_each_choice_equals_a_lone_request_with_its_seed(llm):
    def choices(n, seed):
        params = SamplingParams(n=n, seed=seed, temperature=1.2, logprobs=1)
        return [(c.text, c.logprobs) for c in generate_one(llm, random_ids(100), params).outputs]

    four = choices(4, 11)
    assert four == [choices(1, 11 + index)[0] for index in range(4)]
    assert len({text for text, _ in four + choices(4, 500)}) == 8


def test_the_cache_is_hit_only_by_the_same_prefix_under_the_same_salt(llm):
    def hits(ids, salt=None, **fields):
        prompt = TokensPrompt(prompt_token_ids=ids, cache_salt=salt)
        return generate_one(llm, prompt, greedy(1, **fields)).num_cached_tokens

    ids = random_ids(65)
    assert [hits(ids), hits(ids), hits(ids[:64]), hits([7, *ids[1:]])] == [0, 64, 48, 0]
    assert [hits(ids, "a"), hits(ids, "b"), hits(ids, "a")] == [0, 0, 64]
    assert hits(ids, skip_reading_prefix_cache=True) == 0
    assert llm.reset_prefix_cache() and hits(ids) == 0


def test_chat_renders_one_conversation_or_many(llm, tokenizer):
    conversations = [[{"role": "user", "content": text}] for text in ("Hello", "Bye")]
    outputs = llm.chat(conversations, greedy(), use_tqdm=False)
    for conversation, output in zip(conversations, outputs, strict=True):
        expected = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)
        assert output.prompt_token_ids == expected.input_ids
        assert answer(*llm.chat(conversation, greedy(), use_tqdm=False)) == answer(output)


def test_the_progress_bar_counts_prompts(llm, capsys):
    llm.generate(["a", "b", "c"], SamplingParams(n=2, max_tokens=2))
    shown = capsys.readouterr().err
    assert "3/3" in shown and "tok/s" in shown


def test_timings_are_in_order(make_llm):
    metrics = generate_one(make_llm(), "Hi", greedy(ignore_eos=True)).metrics
    assert 0 < metrics.queued_ts < metrics.scheduled_ts < metrics.first_token_ts
    assert metrics.first_token_ts < metrics.last_token_ts and metrics.num_generation_tokens == 8
    assert generate_one(make_llm(disable_log_stats=True), "Hi", greedy()).metrics is None


def test_threads_can_share_an_llm(llm):
    def ask(seed):
        return answer(generate_one(llm, random_ids(40, seed), greedy(logprobs=1)))

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, range(8)))
    assert together == [ask(seed) for seed in range(8)]


def test_the_engine_can_be_stepped_by_hand(llm):
    engine = llm.llm_engine
    expected = generate_one(llm, "kept", greedy(6)).outputs[0].token_ids
    engine.add_request("kept", "kept", greedy(6))
    for _ in range(2):
        engine.add_request("twin", "dropped", SamplingParams(n=2, ignore_eos=True))
    assert [output.request_id for output in engine.step()] == ["kept", "twin", "twin"]
    engine.abort_request(["twin", "unknown"])
    assert engine.get_num_unfinished_requests() == 3
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    twins = [output for output in outputs if output.request_id == "twin"]
    assert [[c.finish_reason for c in output.outputs] for output in twins] == [["abort"] * 2] * 2
    kept = [output.outputs[0].token_ids for output in outputs if output.request_id == "kept"]
    assert kept == [expected[:count] for count in range(2, 7)]


def test_generate_leaves_the_outputs_of_requests_that_are_stepped_by_hand(llm):
    engine = llm.llm_engine
    for label, count in (("short", 2), ("long", 40)):
        engine.add_request(label, "Hi", greedy(count, ignore_eos=True))
    assert generate_one(llm, "Other", greedy(4)).prompt == "Other"
    assert engine.get_num_unfinished_requests() == 2
    lengths = {}
    while engine.has_unfinished_requests():
        lengths |= {each.request_id: len(each.outputs[0].token_ids) for each in engine.step()}
    assert lengths == {"short": 2, "long": 40}
