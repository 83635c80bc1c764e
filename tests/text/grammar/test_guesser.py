"""What is guessed under a constraint, on a real vocabulary."""

import json
import random

import pytest

from tests.text.constrained import EOS_IDS, allowed, compiler_for
from tokenmill.text.grammar.compiler import GrammarCompiler, compute_masks
from tokenmill.text.grammar.guesser import Guesser
from tokenmill.text.grammar.json_place import Part, place_in

RECORD = {"guest": "Ottoline Varga", "mail": "o.varga@example.net", "nights": 14, "rate": 89.5}
KINDS = {str: "string", int: "integer", float: "number"}
SCHEMA = {
    "properties": {key: {"type": KINDS[type(value)]} for key, value in RECORD.items()},
    "required": list(RECORD),
    "type": "object",
}
PROMPT = (
    "Give guest, mail, nights, rate.\n"
    "We expect Ottoline Varga (o.varga@example.net) for 14 nights, at 89.5 each."
)


def misses(tokenizer, matcher, prompt, reply):
    """The reply's tokens that were not guessed."""
    guesser, missed = matcher.guesser(tokenizer.encode(prompt)), []
    for token in tokenizer.encode(reply, add_special_tokens=False):
        guess = guesser.guess([], compute_masks([matcher])[0])
        if guess is None or guess[0] != token:
            missed.append(tokenizer.token_bytes(token).decode())
        assert matcher.accept(token)
        guesser.extend([token])
    return missed


@pytest.mark.parametrize(
    "layout", [{"indent": 2}, {"indent": 4}, {}, {"separators": (",", ":")}], ids=str
)
def test_a_record_is_guessed_but_for_its_layout_and_how_values_begin(compiler, tagged, layout):
    reply = json.dumps(RECORD, **layout)
    assert len(tagged.encode(reply)) > 35
    assert len(misses(tagged, compiler.compile(json=SCHEMA), PROMPT, reply)) <= 5


def test_guesses_begin_after_a_thought_that_is_no_json(compiler, tagged):
    thought, answer = '<think>Say "a": {or [not "</think>', json.dumps(RECORD, indent=2)
    in_thought, in_all = (
        misses(tagged, compiler.compile(json=SCHEMA, reasoning="optional"), PROMPT, reply)
        for reply in (thought, thought + answer)
    )
    assert len(in_all) - len(in_thought) <= 6


def test_a_passage_is_copied_with_its_escapes(compiler, tagged):
    code = 'def greet(name):\n\tprint("Good day to you, dear", name)\n\treturn "done"\n' * 2
    reply = json.dumps({"old": code})
    missed = misses(tagged, compiler.compile(json_object=True), f"Edit this:\n{code}", reply)
    assert len(missed) < len(tagged.encode(reply)) / 4


@pytest.mark.parametrize(
    ("constraint", "reply"),
    [
        ({"regex": "The weather for tomorrow is (fine|foul)"}, "The weather for tomorrow is"),
        ({"choice": ["rain and wind", "snow and ice"]}, "snow and ice"),
        ({"grammar": 'start: <tool_call> "open the door"'}, "<tool_call>open the door"),
    ],
)
def test_forced_text_and_an_option_that_the_prompt_names(compiler, tagged, constraint, reply):
    assert misses(tagged, compiler.compile(**constraint), "We had snow.", reply) == []


@pytest.mark.parametrize("start", ["<tool_call>", "<tool_call> | </tool_call>"])
def test_a_token_that_the_model_has_no_row_for_is_never_guessed(compiler, tagged, start):
    (first_added,) = tagged.encode("<think>")
    for each, can_guess in (compiler, True), (GrammarCompiler(tagged, first_added, EOS_IDS), False):
        matcher = each.compile(grammar=f"start: {start}")
        assert bool(matcher.guesser([]).guess([], compute_masks([matcher])[0])) == can_guess


BYTES_AND_A_RULE = [*(bytes([it]) for it in range(256)), b"-" * 64]


def kind_of_guess(prompt, reply, allowed_bytes):
    guesser = Guesser(BYTES_AND_A_RULE, lambda text: text[0], len(BYTES_AND_A_RULE), prompt)
    mask = sum(1 << it for it in allowed_bytes).to_bytes(33, "little")
    return guesser.guess(reply, mask)[1]


@pytest.mark.parametrize(("num_rules", "is_found"), [(2000, True), (2100, False)])
def test_long_tokens_do_not_lengthen_the_text_that_is_searched(num_rules, is_found):
    kind = kind_of_guess([*b"Varga ", *[256] * num_rules], b'{"a": "Var', b'gx"')
    assert (kind == "rest of a word") == is_found


@pytest.mark.parametrize(("length", "is_found"), [(64, True), (65, False)])
def test_a_very_long_key_is_not_searched_for(length, is_found):
    """A search may cost its length times the prompt's, and every stream waits for it."""
    key = b"k" * length
    assert (kind_of_guess(key + b", next", b'{"%s": 1, "' % key, b"no") == "next key") == is_found


@pytest.mark.parametrize("vocabulary", ["tagged", "sentencepiece"])
@pytest.mark.parametrize("constraint", [{"json": SCHEMA}, {"json": {}}, {"regex": "(?s:.*)"}])
def test_any_reply_gets_a_guess_that_its_mask_allows_or_none(request, vocabulary, constraint):
    tokenizer, rng = request.getfixturevalue(vocabulary), random.Random(0)
    start = compiler_for(tokenizer).compile(**constraint)
    marks = [tokenizer.encode(it, add_special_tokens=False)[-1] for it in '"{}[]:,\\ \n1a🦉']
    marks += tokenizer.encode('a": "b", "c": [1.5, "\\"', add_special_tokens=False)
    num_guesses = 0
    for _ in range(12):
        matcher, draft = start.copy(), []
        guesser = matcher.guesser(rng.choices(marks, k=rng.choice([0, 60])))
        while len(draft) < 40 and not set(EOS_IDS) & set(draft):
            ids = allowed(matcher)
            if guess := guesser.guess(draft, compute_masks([matcher])[0]):
                assert guess[0] in ids
                num_guesses += 1
            draft.append(int(rng.choice([it for it in marks if it in ids] + [rng.choice(ids)])))
            matcher.accept(draft[-1])
    assert num_guesses


@pytest.mark.parametrize(
    ("text", "part", "written"),
    [
        (b'{"na', Part.KEY, b"na"),
        (b'{"a"', Part.AFTER_KEY, b""),
        (b'{"a": ', Part.BEFORE_VALUE, b" "),
        (b'{"a": "x\\"y', Part.STRING, b'x\\"y'),
        (b'{"a": ["x", "y', Part.STRING, b"y"),
        (b'{"a": ["x"], "b', Part.KEY, b"b"),
        (b'{"a": [{"b', Part.KEY, b"b"),
        (b'{"a": -1.', Part.WORD, b"-1."),
        (b'{"a": 1},\n', Part.AFTER_VALUE, b"},\n"),
        (b'{"a": [\n ', Part.AFTER_OPENER, b"[\n "),
    ],
)
def test_the_place_in_json(text, part, written):
    assert place_in(text)[:2] == (part, written)
