"""Drafts under a constraint save steps and change no bit, with llguidance and the real kernels."""

import json

import pytest

from tests.api.helpers import Scripted, Wrapped, answer, generate_one, greedy
from tests.api.test_draft_model import drafting
from tests.api.test_structured import SCHEMA
from tests.text.grammar.test_compiler import COSTLY
from tokenmill import SamplingParams
from tokenmill.engine.drafts.ngram import NgramDrafter
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammar import matcher

PROMPT = "Give name, legs, marks. The old Grey Heron has 2 legs."
ANIMAL = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99, "not": {"const": 2}},
        "marks": {"items": {"enum": ["spotted", "striped"]}, "type": "array", "maxItems": 3},
    },
    "required": ["name", "legs", "marks"],
}
CALL = {"begin": "<call>", "schema": ANIMAL, "end": "</call>"}
CONSTRAINTS = {
    "json": {"json": ANIMAL},
    "compact": {"json": ANIMAL, "disable_any_whitespace": True},
    "regex": {"regex": r"(the [0-9] (cat|dog) is here, ){4}"},
    "choice": {"choice": ["the first of the two", "the other one of them"]},
    "grammar": {"grammar": 'root ::= ("this is the " [xy]){3}'},
    "calls": {
        "choice": ["no, and no"],
        "tool_calls": f'start: "call it " %json {json.dumps(SCHEMA)}',
    },
}
IN_TURN = {"max_num_seqs": 1}  # Choices of one call get no drafts while they run together.


def roomy(model):
    return Wrapped(model.runner, free_rows=12)


def params_for(constraint, **fields):
    fields = {"seed": 1, "max_tokens": 80, "logprobs": 2} | fields
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **fields)


def run(llm, params):
    output = answer(generate_one(llm, PROMPT, params))
    return output, llm.llm_engine.stats().counters


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"n": 2, "presence_penalty": 1}], ids=str)
@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_drafts_are_kept_and_change_no_bit(make_llm, tiny_loaded, kind, fields):
    params = params_for(CONSTRAINTS[kind], **fields)
    expected, _ = run(make_llm(speculation=False, **IN_TURN), params)
    found, counters = run(make_llm(roomy(tiny_loaded), **IN_TURN), params)
    assert found == expected
    assert counters.draft_tokens


@pytest.mark.parametrize(
    "fields", [{"ignore_eos": True}, {"stop": ["dog is"]}, {"max_tokens": 7}, {"min_tokens": 9}]
)
def test_every_ending_is_the_same(make_llm, tiny_loaded, fields):
    params = params_for({"regex": "((cat|dog) is here )+"}, n=2, **fields)
    expected, _ = run(make_llm(speculation=False, **IN_TURN), params)
    found, counters = run(make_llm(roomy(tiny_loaded), **IN_TURN), params)
    assert found == expected
    assert counters.draft_tokens


@pytest.mark.parametrize(
    ("constraint", "before"),
    [
        ({"json": ANIMAL}, ""),
        ({"json": ANIMAL, "reasoning": "started"}, "Hm.</think>"),
        (
            {"structural_tag": json.dumps({"structures": [CALL], "triggers": ["<call>"]})},
            "<call>",
        ),
    ],
)
def test_a_record_takes_under_half_the_steps(make_llm, tiny_loaded, constraint, before):
    text = before + json.dumps({"name": "Grey Heron", "legs": 21, "marks": ["spotted"]}, indent=2)
    script = tiny_loaded.tokenizer.encode(text, add_special_tokens=False)
    runner, params = (
        Scripted(roomy(tiny_loaded), script),
        params_for(constraint, max_tokens=len(script)),
    )
    expected, plain = run(make_llm(runner, speculation=False), params)
    found, drafted = run(make_llm(runner), params)
    assert found == expected and found[1][0].text == text
    assert drafted.steps < plain.steps / 2


def test_a_draft_model_guesses_under_the_masks(make_llm, tiny_folder):
    """It is the model itself, so it is right unless it draws what the grammar forbids."""
    params = params_for({"regex": "[a-m]{60}"}, temperature=0)
    expected, plain = run(make_llm(speculation=False), params)
    with drafting(tiny_folder, tiny_folder) as llm:
        found, drafted = run(llm, params)
    assert found == expected
    assert drafted.steps < plain.steps / 2


def test_a_limit_that_only_a_draft_meets_leaves_the_answers_lexer_alone(
    make_llm, tiny_loaded, monkeypatch
):
    (newline,) = tiny_loaded.tokenizer.encode("\n", add_special_tokens=False)
    lexers = []
    compile_ = matcher.TokenIndex.compile
    monkeypatch.setattr(
        matcher.TokenIndex, "compile", lambda *args: lexers.append(compile_(*args)) or lexers[-1]
    )
    monkeypatch.setattr(
        NgramDrafter, "propose", lambda _, limits, batch: {it: [newline] for it in limits}
    )
    monkeypatch.setattr(
        matcher, "_LIMITS", matcher.llguidance.LLParserLimits(step_lexer_fuel=20_000)
    )
    constraint = StructuredOutputsParams(regex=f"[0-9a-z]{{20}}(\n{COSTLY})?|[0-9a-z]+\n{COSTLY}")
    params = greedy(12, logprobs=1, structured_outputs=constraint, logit_bias={newline: -100})
    expected, _ = run(make_llm(speculation=False), params)
    found, _ = run(make_llm(roomy(tiny_loaded)), params)
    assert found == expected and found[1][0].finish_reason == "length"
    assert list(map(matcher._is_spent, lexers)) == [False, False, True]


def test_a_mask_at_its_limit_fares_the_same_beside_a_choice_that_could_run_ahead(
    make_llm, tiny_loaded, monkeypatch
):
    """The digits' last mask fits the limit only once the other choice has warmed the lexer."""
    both, own = " [ -z]*[a-m][ -z]{6}x", "[a-z][ -z]*[e-t][ -z]{5}y"
    regex = f"@q{{16}}{both}|#[0-9]{{6}}({both}|{own})"
    params = params_for({"regex": regex}, n=2, max_tokens=18, seed=3, temperature=2)
    monkeypatch.setattr(matcher, "_LIMITS", matcher.llguidance.LLParserLimits(step_lexer_fuel=9500))
    expected, _ = run(make_llm(speculation=False), params)
    assert [choice.finish_reason for choice in expected[1]] == ["length", "error"]
    assert run(make_llm(roomy(tiny_loaded)), params)[0] == expected
