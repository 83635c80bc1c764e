"""Grammars through the whole engine. The tiny model says only noise, so all form is theirs."""

import json
import re
from dataclasses import replace

import pytest

from tests.api.helpers import Scripted, answer, generate_one, greedy, invalid
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.sampling_params import GuidedDecodingParams, StructuredOutputsParams
from tokenmill.text.grammar.compiler import GrammarCompiler

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "tame": {"type": "boolean"}},
    "required": ["name", "tame"],
    "additionalProperties": False,
}


def constrained(constraint, **fields):
    fields = {"n": 4, "seed": 0, "max_tokens": 120} | fields
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **fields)


def texts(llm, params):
    choices = generate_one(llm, "Describe an animal:", params).outputs
    assert [choice.finish_reason for choice in choices] == ["stop"] * params.n
    return [choice.text for choice in choices]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-c]{2}"}, r"[0-9]{3}-[a-c]{2}"),
        ({"choice": ["cat", "dog", "heron"]}, "cat|dog|heron"),
        ({"grammar": 'root ::= "(" [xy] [xy] [xy] ")"'}, r"\([xy]{3}\)"),
    ],
)
def test_each_choice_follows_the_constraint_by_itself(llm, constraint, pattern):
    found = texts(llm, constrained(constraint, n=8))
    assert all(re.fullmatch(pattern, text) for text in found)
    assert len(set(found)) > 1


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logit_bias": {2: 100}},
        {"min_tokens": 3},
        {"stop": ["Observation:", "<|im_start|>"]},
        {"stop_token_ids": [1, 2]},
        {"bad_words": ["true", "false"]},
    ],
    ids=lambda fields: next(iter(fields), "plain"),
)
def test_stop_implies_valid_output_whatever_else_is_asked(llm, fields):
    for text in texts(llm, constrained({"json": SCHEMA}, n=2, **fields)):
        assert json.loads(text).keys() == {"name", "tame"}


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 100},
        {"stop": ["-"]},
        {"stop_token_ids": list(range(49152))},
        {"bad_words": ["-"]},
        {"allowed_token_ids": [2]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_cannot_hold_with_the_constraint_is_named(llm, fields, caplog):
    params = constrained({"regex": "[0-9]-[0-9]"}, n=1, **fields)
    assert generate_one(llm, "Hi", params).outputs[0].finish_reason == "error"
    (name,) = fields
    assert re.search(f"ends: {name} cannot be honoured|Leave it out of {name}[.]", caplog.text)


@pytest.mark.parametrize("regex", ["[0-9]{2}", "[0-9]*"])
def test_with_ignore_eos_a_finished_value_is_followed_by_eos_up_to_the_limit(llm, regex):
    fields = {"max_tokens": 9, "logit_bias": {2: 100}}
    ended = generate_one(llm, "Hi", constrained({"regex": regex}, **fields)).outputs
    params = constrained({"regex": regex}, ignore_eos=True, **fields)
    for choice, plain in zip(generate_one(llm, "Hi", params).outputs, ended, strict=True):
        assert (choice.text, choice.finish_reason) == (plain.text, "length")
        assert choice.token_ids == (plain.token_ids + [2] * 9)[:9]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": " three"}, "one two"),
        ({"stop": "wo thr"}, "one t"),  # From inside one token to inside the next.
        ({"stop": "ne two t", "include_stop_str_in_output": True}, "one two t"),
        ({"stop": "three"}, None),  # The text was valid before this token and after it.
        ({"stop": "one"}, None),
        ({"stop": "two ", "include_stop_str_in_output": True}, None),
        ({"stop_token_ids": [1296]}, "one two"),
    ],
)
def test_a_stop_is_a_success_if_the_text_that_it_leaves_is_valid(
    make_llm, tiny_loaded, tokenizer, fields, expected
):
    assert tokenizer.decode(1296) == " three"
    llm = make_llm(Scripted(tiny_loaded.runner, tokenizer.encode("one two three four")))
    params = constrained({"regex": "[a-z]+( [a-z]+)*"}, n=1, **fields)
    (choice,) = generate_one(llm, "Count:", params).outputs
    assert choice.finish_reason == ("stop" if expected else "error")
    assert expected in (None, choice.text)


def test_an_eos_that_is_ordinary_text_ends_no_unfinished_value(tiny_loaded, tokenizer):
    (dot,) = tokenizer.encode(".")
    config = replace(tiny_loaded.config, eos_token_ids=(2, dot))
    grammars = GrammarCompiler(tokenizer, config.vocab_size, config.eos_token_ids)
    model = replace(tiny_loaded, config=config, grammars=grammars)
    llm = LLM.from_engine_args(EngineArgs(config.model), model)
    params = constrained({"regex": "[0-9][.0-9][0-9]"}, n=2, logit_bias={dot: 100})
    assert all(re.fullmatch(r"[0-9]\.[0-9]", text) for text in texts(llm, params))


def test_output_that_is_cut_off_says_so(llm):
    params = constrained({"json": SCHEMA}, n=1, max_tokens=3)
    assert generate_one(llm, "Hi", params).outputs[0].finish_reason == "length"


def test_a_constraint_may_force_more_text_than_could_ever_be_written(llm):
    params = constrained({"regex": "[ab]((c{1000}){1000}){1000}"}, n=8, max_tokens=4)
    for choice in generate_one(llm, "Hi", params).outputs:
        assert choice.finish_reason == "length" and re.fullmatch("[ab]c{3,}", choice.text)


def test_the_older_guided_decoding_works(llm):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["yes"]))
    assert texts(llm, params) == ["yes"]


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "[a-"}, {"$ref": "#/nowhere"}, "{"]
)
def test_a_bad_schema_is_refused(llm, schema):
    with invalid("json"):
        generate_one(llm, "Hi", constrained({"json": schema}))


def test_a_failed_matcher_ends_its_choice_and_harms_nobody(make_llm, tiny_loaded, tokenizer):
    llm = make_llm(Scripted(tiny_loaded.runner, tokenizer.encode("12 words")))
    plain = greedy(12, logprobs=1)
    alone = generate_one(llm, "Beside", plain)
    failed, beside = llm.generate(
        ["Digits", "Beside"], [constrained({"regex": "[0-9]{5}"}, n=1), plain], use_tqdm=False
    )
    assert (failed.outputs[0].text, failed.outputs[0].finish_reason) == ("12", "error")
    assert answer(beside) == answer(alone)
