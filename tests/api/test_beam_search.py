"""Beam search against a plain one over `generate`, which prunes nothing early."""

import dataclasses
import re

import pytest

from tests.api.helpers import generate_one, greedy, invalid, random_ids
from tokenmill import LLM, EngineArgs, SamplingParams, TokensPrompt
from tokenmill.sampling_params import BeamSearchParams, StructuredOutputsParams


def plain_search(llm, prompt, params, eos_ids):
    def score(beam):
        tokens, total = beam
        return total / (len(tokens) - (tokens[-1] in eos_ids)) ** params.length_penalty

    beams, ended = [(prompt, 0.0)], []
    for _ in range(params.max_tokens):
        asking = greedy(1, logprobs=2 * params.beam_width)
        outputs = llm.generate([tokens for tokens, _ in beams], asking, use_tqdm=False)
        grown = [
            ([*tokens, token], total + entry.logprob)
            for (tokens, total), output in zip(beams, outputs, strict=True)
            for token, entry in output.outputs[0].logprobs[0].items()
        ]
        ended += [beam for beam in grown if beam[0][-1] in eos_ids]
        beams = [beam for beam in grown if beam[0][-1] not in eos_ids]
        beams = sorted(beams, key=score, reverse=True)[: params.beam_width]
    return sorted(ended + beams, key=score, reverse=True)[: params.beam_width]


@pytest.mark.parametrize("length_penalty", [0, 1, 4, -1])
def test_the_beams_are_those_of_a_plain_search(tiny_loaded, length_penalty):
    eos_ids = tuple(range(2, 49_000, 9))  # So that some beams end at every step.
    config = dataclasses.replace(tiny_loaded.config, eos_token_ids=eos_ids)
    llm = LLM.from_engine_args(EngineArgs("tiny"), dataclasses.replace(tiny_loaded, config=config))
    prompts = [random_ids(length, length) for length in (1, 3, 20)]
    params = BeamSearchParams(3, 10, length_penalty=length_penalty)
    outputs = llm.beam_search(prompts, params, concurrency_limit=2)
    for prompt, output in zip(prompts, outputs, strict=True):
        found = [(each.tokens, each.cum_logprob) for each in output.sequences]
        assert found == plain_search(llm, prompt, params, set(eos_ids))
        for each in output.sequences:
            ends = each.tokens[-1] in eos_ids
            assert each.finish_reason == ("stop" if ends else "length")
            assert each.stop_reason == (each.tokens[-1] if ends else None)
            chosen = zip(each.logprobs, each.tokens[len(prompt) :], strict=True)
            assert sum(top[token].logprob for top, token in chosen) == pytest.approx(
                each.cum_logprob
            )


def test_a_search_stops_once_no_beam_can_win(tiny_loaded):
    config = dataclasses.replace(tiny_loaded.config, eos_token_ids=tuple(range(2, 49_000, 3)))
    llm = LLM.from_engine_args(EngineArgs("tiny"), dataclasses.replace(tiny_loaded, config=config))
    llm.beam_search([[5, 6]], BeamSearchParams(3, 1000, length_penalty=0))
    assert llm.llm_engine.stats().counters.steps < 10


def test_one_beam_is_the_greedy_answer_whatever_the_engine_reports(make_llm, tokenizer):
    llm = make_llm(max_logprobs=0, logprobs_mode="raw_logits")
    greedily = generate_one(llm, "Hi", greedy(6, ignore_eos=True))
    (output,) = llm.beam_search([{"prompt": "Hi"}], BeamSearchParams(1, 6, ignore_eos=True))
    (beam,) = output.sequences
    assert beam.tokens == greedily.prompt_token_ids + greedily.outputs[0].token_ids
    assert beam.text == tokenizer.decode(beam.tokens) and beam.cum_logprob < 0


def test_beams_end_with_the_context_and_leave_the_engines_seeds_alone(make_llm, tiny_loaded):
    expected = generate_one(make_llm(), "Hi", SamplingParams()).outputs
    llm, context = make_llm(), tiny_loaded.config.max_model_len
    prompt = TokensPrompt(prompt_token_ids=random_ids(context - 2))
    (output,) = llm.beam_search([prompt], BeamSearchParams(2, 50, ignore_eos=True))
    assert [len(each.tokens) for each in output.sequences] == [context] * 2
    assert generate_one(llm, "Hi", SamplingParams()).outputs == expected


def test_every_beam_follows_a_constraint(llm):
    constraint = StructuredOutputsParams(regex="[0-9]{2}-(yes|no)")
    params = BeamSearchParams(4, 12, structured_outputs=constraint)
    (output,) = llm.beam_search(["Hi"], params)
    assert len({tuple(each.tokens) for each in output.sequences}) == 4
    for each in output.sequences:
        assert re.fullmatch(rf"Hi{constraint.regex}<\|im_end\|>", each.text)


def test_bad_input_is_refused_before_any_search(llm):
    with invalid("ignore_eos"):
        constraint = StructuredOutputsParams(regex="a")
        llm.beam_search(
            ["Hi"], BeamSearchParams(2, 5, ignore_eos=True, structured_outputs=constraint)
        )
    with invalid("beam_width"):
        BeamSearchParams(0, 5)
    with invalid("params"):
        llm.beam_search(["Hi"], SamplingParams())
    with invalid("prompt", "index 1"):
        llm.beam_search(["Hi", ""], BeamSearchParams(2, 5), concurrency_limit=1)
    assert llm.llm_engine.stats().counters.steps == 0
