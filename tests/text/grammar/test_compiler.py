import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import llguidance
import pytest

from tests.text.constrained import EOS_IDS, allowed, can_write, compiler_for, random_output
from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.text.grammar.compiler import GrammarCompiler, compute_masks
from tokenmill.text.grammar.matcher import TokenIndex

NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "legs", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["wild", "猫"]}},
}


def tag(begin, end, trigger):
    structure = {"begin": begin, "schema": NUMBER, "end": end}
    return json.dumps({"type": "structural_tag", "structures": [structure], "triggers": [trigger]})


CASES = {
    "json": (
        {"json": NUMBER},
        ['{"a":1}', '{\n    "a": 1\n}'],
        ["{}", '{"a":"1"}', '{"a":1,"b":2}'],
    ),
    "json as text": ({"json": json.dumps(NUMBER)}, ['{"a": 1}'], ['{"a": 1']),
    "any json": ({"json": {}}, ["[1]", "null"], ["word"]),
    "json_object": ({"json_object": True}, ["{}", '{"x": [true]}'], ["[]", "{} "]),
    "regex": ({"regex": r"\d{2}/[a-c]+"}, ["12/abc"], ["12/", "12/d"]),
    "choice": ({"choice": ["yes", "yes sir", 'é"🦉\n']}, ["yes", "yes sir", 'é"🦉\n'], ["ye", ""]),
    "odd choices": ({"choice": ["\x7f\0", ""]}, ["\x7f\0", ""], ["\x7f"]),
    "indented lark": ({"grammar": '// A comment.\n\n  start : "a"'}, ["a"], ["b"]),
    "lark": ({"grammar": 'start: "(" start* ")"'}, ["(()())"], ["(()"]),
    "lark with a token": ({"grammar": 'start: <tool_call> "x"'}, ["<tool_call>x"], ["x"]),
    "lark that quotes a token": (
        {"grammar": 'start: "<think>" /<think>/ // <think>'},
        ["<think><think>"],
        ["<think>"],
    ),
    "gbnf": ({"grammar": 'root ::= "a" [0-9]+'}, ["a12"], ["a"]),
    "text of added tokens": (
        {"choice": ["<think>a<|im_end|>"]},
        ["<think>a<|im_end|>"],
        ["<think>a"],
    ),
    "tag": (
        {"structural_tag": tag("<function=f>", "</function>", "<function")},
        ["Hi", 'So <function=f>{"a": 1}</function>.'],
        ["<function=g>", "<function=f>{}</function>"],
    ),
    "tag that is a token": (
        {"structural_tag": tag("<tool_call>", "</tool_call>", "<tool_call>")},
        ['So <tool_call>{"a": 1}</tool_call>'],
        ["<tool_call>{}</tool_call>"],
    ),
    "tag that only looks like a token": (
        {"structural_tag": tag("<f>", "</f>", "<f>")},
        ['<f>{"a": 1}</f>'],
        ["<f>{}</f>"],
    ),
    "no whitespace": ({"json": NUMBER, "disable_any_whitespace": True}, ['{"a":1}'], ['{"a": 1}']),
    "own whitespace": ({"json": NUMBER, "whitespace_pattern": "\t"}, ['{"a":\t1}'], ['{"a": 1}']),
    "no other properties": (
        {"json": {"type": "array", "items": NUMBER}, "disable_additional_properties": True},
        ['[{"a":1}]'],
        ['[{"a":1,"b":2}]'],
    ),
}


@pytest.mark.parametrize(("constraint", "good", "bad"), CASES.values(), ids=CASES)
def test_each_kind_allows_its_language_alone(constraint, good, bad, compiler, tagged):
    matcher = compiler.compile(**constraint)
    assert [text for text in good + bad if can_write(tagged, matcher, text)] == good


@pytest.mark.parametrize("name", ["smollm2", "sentencepiece"])
def test_whatever_ends_is_valid(name, loaded):
    tokenizer, rng = loaded[name], random.Random(5)
    matcher = compiler_for(tokenizer).compile(json=PET)
    for _ in range(25):
        pet = json.loads(random_output(tokenizer, matcher, rng))
        assert pet.keys() == {"name", "legs", "tags"}
        assert len(pet["name"]) <= 6 and 0 <= pet["legs"] <= 8
        assert len(pet["tags"]) <= 2 and set(pet["tags"]) <= {"wild", "猫"}


@pytest.mark.parametrize("space", [" ", "\n", "\t", "\r"])
def test_whitespace_cannot_go_on(space, compiler, tagged):
    lenient = NUMBER | {"x-guidance": {"whitespace_pattern": r"\s+"}}
    for matcher in (compiler.compile(json_object=True), compiler.compile(json=lenient)):
        assert not can_write(tagged, matcher, "{\n" + space * 50 + '"a":1}')


def test_every_eos_is_masked_until_the_value_is_complete(compiler, tagged):
    matcher = compiler.compile(json={"type": "string"})
    for token_id in tagged.encode('"one two"'):
        assert not set(EOS_IDS) & set(allowed(matcher))
        assert not matcher.is_complete()
        assert matcher.accept(token_id)
    assert sorted(allowed(matcher)) == sorted(EOS_IDS)
    assert matcher.is_complete()


def test_a_failed_matcher_spares_its_copies_and_its_batch(compiler, tagged):
    good = compiler.compile(choice=["yes", "no"])
    bad, (alone,) = good.copy(), compute_masks([good])
    assert not bad.accept(tagged.encode("maybe")[0])
    assert compute_masks([bad, good, compiler.compile(choice=["yes", "no"])]) == [
        None,
        alone,
        alone,
    ]
    assert bad.error.endswith("fails parse") and not bad.is_complete()
    assert good.error is None
    assert compute_masks([]) == []


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that are compiled from now on, with lexers of at most 400 states."""
    grammars, compile_ = [], TokenIndex.compile
    limits = llguidance.LLParserLimits(max_lexer_states=400, verbose_errors=False)
    monkeypatch.setattr("tokenmill.text.grammar.matcher._LIMITS", limits)
    monkeypatch.setattr(TokenIndex, "compile", lambda *a: grammars.append(a[1]) or compile_(*a))
    return grammars


@pytest.mark.parametrize("batch_size", [1, 8])
def test_copies_that_fill_their_lexer_answer_as_each_would_alone(
    compiler, tagged, compiled, batch_size
):
    root, rng = compiler.compile(regex="[ab]*a[ab]{12}"), random.Random(0)
    a, b = tagged.convert_tokens_to_ids(["a", "b"])
    wanted, may_end = compute_masks([root]), root.copy()
    assert all(map(may_end.accept, [a] * 13))
    wanted += compute_masks([may_end])
    for _ in range(40 // batch_size):
        texts = {root.copy(): [] for _ in range(batch_size)}
        for _ in range(30):
            masks = []
            while len(masks) < batch_size:
                masks += compute_masks(list(texts)[len(masks) :])
            for mask, (matcher, ids) in zip(masks, texts.items(), strict=True):
                is_complete = ids[-13:-12] == [a]
                assert (mask, matcher.is_complete()) == (wanted[is_complete], is_complete)
                ids.append(rng.choice([a, b]))
                assert matcher.accept(ids[-1])
    assert 2 < len(compiled) < 40  # Copies share each new lexer too.


def test_a_copy_that_fills_a_lexer_alone_fails_alone(compiler, tagged, compiled):
    root = compiler.compile(regex="[ab]*a[ab]{12}")
    a, b = tagged.convert_tokens_to_ids(["a", "b"])
    long, short, wrong = root.copy(), root.copy(), root.copy()
    assert all(map(short.accept, [a] * 12))
    assert not wrong.accept(*tagged.encode('"')) and len(compiled) == 1
    assert not all(map(long.accept, random.Random(0).choices([a, b], k=2000)))
    compiled.clear()
    assert compute_masks([long]) == [None] and not long.is_complete() and not compiled
    assert short.accept(b) and short.is_complete() and a in allowed(root.copy())
    assert len(compiled) == 1


LONG_RUN = "[ab]((c{1000}){1000}){1000}"
FORCING = {
    "regex": {"regex": LONG_RUN},
    "rules": {"grammar": 'start: /[ab]/ x{1000}\nx: y{1000}\ny: "c"'},
    "own options": {"grammar": f'%llguidance {{"no_forcing": false}}\nstart: /{LONG_RUN}/'},
    "after a thought": {"regex": LONG_RUN, "reasoning": "optional"},
}


@pytest.mark.parametrize("constraint", FORCING.values(), ids=FORCING)
def test_a_mask_looks_only_one_token_into_forced_text(constraint, compiler, tagged):
    """Following any of these to its end would exceed a limit and fail the matcher."""
    runs = {id_ for id_ in range(len(tagged)) if set(tagged.token_bytes(id_)) == set(b"c")}
    matcher = compiler.compile(**constraint)
    assert matcher.accept(*tagged.encode("a")) and len(runs) > 1
    for token_id in runs:
        assert set(allowed(matcher)) == runs
        assert matcher.accept(token_id)


COSTLY = "([ -z]*[a-m][ -z]{30}|[ -z]*[e-t][ -z]{31})x"


def test_a_mask_that_costs_too_much_spares_other_uses_of_the_constraint(compiler, tagged):
    (newline,), pattern = tagged.encode("\n"), f"yes|\n{COSTLY}"
    earlier, costly = compiler.compile(regex=pattern), compiler.compile(regex=pattern)
    sibling = costly.copy()
    assert costly.accept(newline)
    assert compute_masks([costly]) == [None]
    assert "too many expressions" in costly.error
    assert can_write(tagged, sibling, "yes")
    many = [sibling.copy() for _ in range(3)]
    assert all(each.accept(newline) for each in many)
    assert compute_masks(many) == [None]  # One call compiles for one matcher at most.
    assert can_write(tagged, earlier, "yes")
    assert can_write(tagged, compiler.compile(regex=pattern), "yes")


@pytest.mark.parametrize("extra", [-3, 100])
def test_the_model_may_have_more_or_fewer_rows_than_tokens(extra, sentencepiece):
    width = len(sentencepiece) + extra
    matcher = GrammarCompiler(sentencepiece, width, EOS_IDS).compile(regex="(?s:.*)")
    assert 8 * len(compute_masks([matcher])[0]) >= width
    assert allowed(matcher).max() < len(sentencepiece)


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize(
    ("reasoning", "good", "bad"),
    [
        (
            "optional",
            ['{"a":1}', '<think>\n{ Hm.\n</think>\n\n{"a":1}', '<think></think>{"a":1}'],
            ["Hm.", "<think>Hm.", "<think>Hm.</think>", "<think>Hm.</think>Hm.</think>{}"],
        ),
        ("started", ['Hm.</think>{"a":1}', '<think>Hm.</think>{"a":1}'], ['{"a":1}', "</think>{}"]),
    ],
)
def test_the_constraint_starts_after_the_thought(
    tags_are_tokens, reasoning, good, bad, tagged, compiler, sentencepiece
):
    tokenizer = tagged if tags_are_tokens else sentencepiece
    compiler = compiler if tags_are_tokens else compiler_for(sentencepiece)
    matcher = compiler.compile(json=NUMBER, reasoning=reasoning)
    assert [text for text in good + bad if can_write(tokenizer, matcher, text)] == good


def test_a_closing_tag_that_is_written_in_pieces_ends_the_thought_too(compiler, tagged):
    matcher = compiler.compile(choice=["7"], reasoning="started")
    for piece in ("Hm", "</", "think", ">"):
        assert all(map(matcher.accept, tagged.encode(piece)))
    assert {tagged.token_text(id_) for id_ in allowed(matcher)} == {"7", "\n", "\n\n"}


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def chain(length):
    links = {
        f"d{index}": {"$ref": f"#/$defs/d{index + 1}", "type": "null"} for index in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def flat(count, required):
    properties = {f"p{index}": {"type": "string"} for index in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties) * required}


BAD = {
    "pattern": ("json", {"type": "string", "pattern": "[a-"}, "pattern '.a-' is invalid"),
    "reference": ("json", {"$ref": "#/nowhere"}, "does not exist"),
    "only itself": ("json", {"$ref": "#"}, "leads only to itself"),
    "unsatisfiable": (
        "json",
        {"type": "integer", "minimum": 2, "maximum": 1},
        "no value can satisfy it",
    ),
    "remote": ("json", {"$ref": "https://example.invalid/a.json"}, "does not exist in the schema"),
    "dynamic": ("json", {"$dynamicRef": "#a"}, "dynamicRef is not supported"),
    "type": ("json", {"type": "float"}, 'type cannot be ."float".'),
    "circle": ("json", {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "go round in a circle"),
    "endless": ("json", NUMBER | {"properties": {"a": {"$ref": "#"}}}, "no value can satisfy it"),
    "not json": ("json", "{", "not valid JSON"),
    "nan": ("json", {"minimum": float("nan")}, "not valid JSON"),
    "not a schema": ("json", "[]", "must be a JSON schema object"),
    "surrogate": ("json", '{"const": "\\ud83c"}', "lone surrogate"),
    "deep": ("json", nested(101), "limit of 100 levels"),
    "deep text": ("json", "[" * 100_000, "limit of 100 levels"),
    "large": ("json", {"const": "a" * 2**20}, "limit of 1,048,576 characters"),
    "large once escaped": ("json", {"const": "猫" * 2**18}, "limit of 1,048,576 bytes"),
    "huge enum": ("json", {"enum": [0] * 2_000_000}, "limit of 250,000 JSON values"),
    "many choices": ("choice", [""] * 2_000_000, "limit of 250,000 JSON values"),
    "many properties": ("json", flat(5001, required=True), "5,001 properties; the limit is 5,000"),
    "many kinds of property": (
        "json",
        {"properties": {f"p{index}": {"const": index} for index in range(481)}},
        "481 different schemas; the limit is 480",
    ),
    "many gbnf rules": ("grammar", "r ::= r\n" * 2001, "limit of 2,000 rules"),
    "chain of references": ("json", chain(10_000), "nested too deeply"),
    "chain of rules": (
        "grammar",
        "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(10_000)) + 'r10000: "a"',
        "nested too deeply",
    ),
    "regex": ("regex", "(a", "unclosed group"),
    "costly first mask": ("regex", COSTLY, "too many expressions"),
    "no choices": ("choice", [], "at least one string"),
    "number as a choice": ("choice", [1], "must be text"),
    "lark": ("grammar", "start: missing", "missing"),
    "prose": ("grammar", "Only digits, please.", "neither Lark .* nor valid GBNF"),
    "long gbnf": ("grammar", 'root ::= "a"' + " " * 2**16, "limit of 65,536"),
    "blank lines": ("grammar", "\n" * 2**20, "limit of 65,536"),  # Hours, if the scan is quadratic.
    "long text": ("json", "[" + "[]," * 2**19, "limit of 1,048,576 characters"),
    "no structures": ("structural_tag", "{}", "needs a list of structures"),
    "no trigger": ("structural_tag", tag("<a>", "</a>", "<b"), "no trigger for '<a>'"),
    "newer tag format": ("structural_tag", '{"format": {}}', "'format' is not supported"),
}


@pytest.mark.parametrize(("kind", "value", "cause"), BAD.values(), ids=BAD)
def test_a_bad_constraint_is_refused_with_its_cause(kind, value, cause, compiler):
    with pytest.raises(VLLMValidationError, match=cause) as caught:
        compiler.compile(**{kind: value})
    assert caught.value.parameter == kind


@pytest.mark.parametrize("given", [{}, {"json_object": False}, {"regex": "a", "choice": ["a"]}])
def test_exactly_one_kind_is_needed(given, compiler):
    with pytest.raises(VLLMValidationError, match="exactly one"):
        compiler.compile(**given)


def test_a_model_without_eos_cannot_be_constrained(sentencepiece):
    with pytest.raises(UnsupportedError, match="end-of-sequence"):
        GrammarCompiler(sentencepiece, len(sentencepiece), []).compile(regex="a")


def test_large_constraints_within_the_limits_work(compiler, tagged):
    assert can_write(tagged, compiler.compile(json=nested(98)), "[[]]")
    assert can_write(tagged, compiler.compile(json=chain(100)), "null")
    assert can_write(tagged, compiler.compile(choice=[f"w{n}" for n in range(5000)]), "w4999")


def test_objects_with_many_properties_work(compiler, tagged):
    assert can_write(tagged, compiler.compile(json=flat(4000, False)), '{"p3999":"", "p0": "a"}')
    matcher = compiler.compile(json=flat(4000, required=True))
    assert all(map(matcher.accept, tagged.encode('{"p0": "", "p1": "')))


def test_an_added_token_is_text_unless_it_is_special(compiler, tagged):
    """Gemma's `<b>` and `<td>` are added tokens, as `<think>` is here."""
    (tag,), (special,) = tagged.encode("<think>"), tagged.encode("[TOOL_CALLS]")
    matcher = compiler.compile(json={"type": "string"})
    assert tag not in allowed(matcher)
    assert matcher.accept(*tagged.encode('"'))
    assert tag in allowed(matcher) and special not in allowed(matcher)
    assert matcher.accept(tag)


def test_the_callers_schema_is_untouched(compiler):
    schema = json.loads(json.dumps(NUMBER))
    compiler.compile(json=schema, disable_additional_properties=True)
    assert schema == NUMBER


def test_threads_can_compile_at_once(sentencepiece):
    compiler = compiler_for(sentencepiece)
    patterns = [f"[ab]{{{count % 20 + 1}}}" for count in range(80)]
    with ThreadPoolExecutor(4) as pool:
        matchers = list(pool.map(lambda pattern: compiler.compile(regex=pattern), patterns))
    for pattern, matcher in zip(patterns, matchers, strict=True):
        assert re.fullmatch(pattern, random_output(sentencepiece, matcher, random.Random(6)))


def test_llguidance_is_not_imported_before_it_is_needed():
    script = "import sys, tokenmill.text.grammar.compiler, tokenmill.text.dialect; "
    script += "assert 'llguidance' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_json_within_lark_means_what_a_json_constraint_does(compiler, tagged):
    schema = {"properties": {"age": {"maximum": 0.95}, "day": {"format": "date", "title": '"/'}}}
    matcher = compiler.compile(
        grammar=f'start: "%json " one <think>\none: %json {json.dumps(schema)}'
    )
    for day, is_valid in (("2024-02-29", True), ("2026-02-29", False)):
        text = f'%json {{"day": "{day}", "age": 0.9}}<think>'
        assert can_write(tagged, matcher, text) == is_valid


@pytest.mark.parametrize("schema", ['{"uniqueItems": true}', '{"type": 7}', "{"])
def test_json_within_lark_is_refused_if_no_grammar_can_hold_it(compiler, schema):
    with pytest.raises(VLLMValidationError, match="grammar"):
        compiler.compile(grammar=f"start: %json {schema}")
