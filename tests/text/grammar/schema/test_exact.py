"""Schemas in the shapes that pydantic, zod and OpenAPI give, judged by an independent validator."""

import datetime
import ipaddress
import itertools
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.support.fuzz import examples
from tests.text.constrained import EOS_IDS, allowed, can_write, compiler_for
from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.grammar.compiler import compute_masks

REFERENCE = jsonschema.Draft202012Validator
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ID = "123e4567-e89b-42d3-a456-426614174000"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: Annotated["Cat | Dog", pydantic.Field(discriminator="kind")] | None = None


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def spelt(value):
    return json.dumps(value, ensure_ascii=False)


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def text(pattern):
    return STRING | {"pattern": pattern}


NULL = {"type": "null"}
FRUITS = ["apple", "fig", "kiwi", "lime", "pear", "plum"]
MANY = [f"k{index}" for index in range(200)]

# A schema, values that a model must be able to write, and values that it must not.
CASES = {
    "closed": (of(Cat), [{"kind": "cat"}], [{"kind": "cat", "x": 1}]),
    "open if it says so": (record(a=INTEGER) | {"additionalProperties": True}, [{"x": 1}], []),
    "open if it lists nothing": ({"type": "object"}, [{"x": 1}], []),
    "required but not listed": (record("b", a=INTEGER), [{"b": 1}], [{"b": 1, "x": 1}]),
    "parts": (
        {
            "allOf": [{"$ref": "#/$defs/base"}, record("b", b={"$ref": "#/$defs/base"})],
            "$defs": {"base": record("a", a=INTEGER)},
        },
        [{"a": 1, "b": {"a": 2}}],
        [{"a": 1, "b": {"a": 2}, "x": 1}, {"a": 1, "b": {"a": 2, "b": 1}}],
    ),
    "parts that share a key": (
        {"allOf": [record("p", p=record("a", a=INTEGER)), record(p=record("b", b=INTEGER))]},
        [{"p": {"a": 1, "b": 2}}],
        [{"p": {"a": 1}}],
    ),
    "one key or the other": (
        record(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}, {}, {"a": 1, "x": 1}],
    ),
    "numbered options": ({"oneOf": [{"const": 1}, {"const": 2}]}, [1, 2], [3]),
    "discriminated": (
        of(Dog),
        [{"kind": "dog", "friend": {"friend": {"kind": "cat"}, "kind": "dog"}}],
        [{"kind": "dog", "friend": {}}],
    ),
    "formats": (
        of(tuple[pathlib.Path, pydantic.SecretStr, bytes, pydantic.UUID4]),
        [["/a", "b", "c", ID]],
        [["/a", "b", "c", ID.replace("-4", "-1")]],
    ),
    "deprecated": (INTEGER | {"deprecated": True}, [1], []),
    "decimal": (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5"], ["-", ""]),
    "set of values": (of(set[Literal["a", "b", "c"]]), [["c", "a"], []], [["a", "a"]]),
    "set of strings": (of(set[str]), [["a", "ab", "", "é\n"]], [["a", "a"], ["é\n", "b", "é\n"]]),
    "any keys": ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"x": 1}], []),
    "listed keys": (of(dict[Literal["a", "b"], int]), [{"b": 1}], [{"c": 1}]),
    "keys of a format": (of(dict[uuid.UUID, datetime.date]), [{ID: "2031-02-03"}], [{"a": 1}]),
    "keys of a length": (of(dict[pydantic.constr(max_length=2), int]), [{"ab": 1}], [{"abc": 1}]),
    "pattern for a listed key": (
        record(a=INTEGER) | {"patternProperties": {"^a$": {"minimum": 5}}},
        [{"a": 5}],
        [{"a": 4}],
    ),
    "never": (record(a={"not": {}}, b=INTEGER), [{"b": 1}], [{"a": 1}]),
    "no dots": (text(r"^(?!\.)(?!.*\.\.)[a-z.]+@x$"), ["a.b@x"], [".a@x", "a..b@x"]),
    "password": (text(r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{3,}$"), ["1aB"], ["abC", "1 B"]),
    "reserved words": (text(r"^(?!no$|_)\w+$"), ["n", "now"], ["no", "_a"]),
    "escaped angle brackets": (text(r"^\<a[\>]$"), ["<a>"], ["a"]),
    "few keys": (record(a=INTEGER, b=INTEGER) | {"maxProperties": 5}, [{"a": 1, "b": 1}], []),
    "set of integers": (of(set[int]), [[1042, 104, 10421]], [[1042, 7, 1042]]),
    "set of six": (of(set[Literal[*FRUITS]]), [["plum", "apple", "pear"]], [["fig", "fig"]]),
    "set of many": (of(set[Literal[*MANY]]), [["k10", "k1", "k100"]], [["k10", "k1", "k10"]]),
    "set of objects": (
        {"items": record(a=INTEGER, b=INTEGER), "uniqueItems": True, "type": "array"},
        [[{"a": 1, "b": 2}, {"a": 2, "b": 1}]],
        [[{"a": 1, "b": 2}, {"b": 2, "a": 1}]],
    ),
    "dates as keys": (
        of(dict[datetime.date, int]),
        [{"2024-03-31": 1, "2024-02-29": 2, "2000-02-29": 3}],
        [{"2026-02-29": 1}, {"1900-02-29": 1}, {"2024-04-31": 1}],
    ),
    "times": (
        of(datetime.datetime),
        ["2024-02-29T23:59:59.5+02:00"],
        ["2026-02-29T00:00:00Z", "2024-01-01T12:00:60Z"],
    ),
    "email": (STRING | {"format": "email"}, ["a.b@c.d", '"a b"@[IPv6:::1]'], ["a..b@c", "a"]),
    "boundaries": (text(r"^(\bcat\b|dog)$"), ["cat", "dog"], ["cow"]),
    "back-reference": (text(r"^([ab])\1$"), ["aa", "bb"], ["ab"]),
    "no properties listed": (record(), [{}, {"x": [1]}], [[]]),
    "any order": (record(age=INTEGER, name=STRING), [{"name": "", "age": 1}], []),
    "many keys": (
        record(MANY[:2], **dict.fromkeys(MANY, INTEGER)),
        [{"k199": 1, "k1": 1, "k19": 1, "k0": 1}],
        [{"k199": 1, "k1": 1}, {"k0": 1, "k1": 1, "k200": 1}],
    ),
    "64 keys": (
        record(MANY[:64], **dict.fromkeys(MANY[:64], NULL)),
        [dict.fromkeys(MANY[63::-1])],
        [{}],
    ),
    "63 keys": (
        record(MANY[:63], **dict.fromkeys(MANY[:63], NULL)),
        [dict.fromkeys(MANY[62::-1])],
        [{}],
    ),
    "set of anything": (of(set[str | bool | None]), [[None, "a", True]], [[None, None]]),
    "no key fits": (
        {"propertyNames": INTEGER, "minProperties": 1, "type": ["object", "null"]},
        [None],
        [{}],
    ),
    "condition": (
        record("a", a={"enum": [1, 2]}, b=INTEGER, c=INTEGER)
        | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}
        | {"else": {"required": ["c"]}},
        [{"b": 0, "a": 1}, {"a": 2, "c": 0}],
        [{"a": 1, "c": 0}, {"a": 2}],
    ),
    "overlapping options": ({"oneOf": [INTEGER, {"type": "number"}]}, [1.5], [1]),
    "older drafts": (
        {"items": [{"minimum": 1, "exclusiveMinimum": True}], "additionalItems": False},
        [[2]],
        [[1], [2, 2]],
    ),
}

MAY_DEAD_END = [
    CASES[name][0] for name in ("back-reference", "set of objects", "overlapping options")
]


@pytest.fixture(scope="module")
def compiler(sentencepiece):
    return compiler_for(sentencepiece)


def random_walk(tokenizer, matcher, rng):
    """Walks the masks, and likes whatever ends a value. No path may lead to a dead end."""
    endings = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in b'"]}@'])
    matcher, output = matcher.copy(), []
    while EOS_IDS[0] not in (ids := allowed(matcher).tolist()):
        assert len(output) < 20_000, tokenizer.decode(output[:200])
        preferred = [id_ for id_ in endings if id_ in ids] if rng.random() < 0.3 else []
        output.append(rng.choice(preferred or ids[:70]))
        assert matcher.accept(output[-1]), matcher.error
    return json.loads(tokenizer.decode(output))


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_a_generated_schema_is_usable_and_its_outputs_are_valid(
    schema, good, bad, compiler, sentencepiece
):
    matcher, rng = compiler.compile(json=schema), random.Random(1)
    assert [it for it in good + bad if is_taken(sentencepiece, matcher, spelt(it))] == good
    for _ in range(0 if schema in MAY_DEAD_END else 5):
        reference = jsonschema.Draft4Validator if "additionalItems" in schema else REFERENCE
        reference(schema).validate(random_walk(sentencepiece, matcher, rng))


def after(tokenizer, matcher, text):
    """The matcher after `text`, a byte at a time, or None if a mask is in the way."""
    matcher = matcher.copy()
    for token_id in tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in text.encode()]):
        if token_id not in allowed(matcher):
            return None
        assert matcher.accept(token_id), matcher.error
    return matcher


def is_taken(tokenizer, matcher, text):
    """As `can_write`, but a dead end is only a no."""
    matcher = matcher.copy()
    for byte in text.encode():
        token_id = tokenizer.convert_tokens_to_ids(f"<0x{byte:02X}>")
        (mask,) = compute_masks([matcher])
        if mask is None or not mask[token_id // 8] >> token_id % 8 & 1:
            return False
        assert matcher.accept(token_id), matcher.error
    return matcher.is_complete()


@pytest.mark.parametrize(
    ("schema", "start", "dead_end"),
    [
        (of(set[Literal["a", "b"]]), '["b","a"', ","),
        (of(set[Literal[*MANY]]), '["k199","k19', "9"),
        (of(set[Literal[*MANY[:70]]]), spelt(MANY[:70])[:-1], ","),
        (of(set[pydantic.conint(ge=1, le=100)]), "[57,5", "7"),
        (of(set[datetime.date]), '["2024-03-31","2024-03-3', "1"),
        (of(dict[str, int]), '{"a":1,"a', '"'),
        (CASES["many keys"][0], '{"k199":1,"k19', "9"),
        (record(a=INTEGER), '{"a":1', ","),
        (record(a=INTEGER) | {"additionalProperties": True, "maxProperties": 1}, '{"x":1', ","),
    ],
)
def test_the_mask_turns_the_model_away_before_a_dead_end(
    schema, start, dead_end, compiler, sentencepiece
):
    matcher = after(sentencepiece, compiler.compile(json=schema), start)
    assert len(allowed(matcher)) and after(sentencepiece, matcher, dead_end) is None


def test_a_dead_end_is_an_error(compiler, sentencepiece):
    schema = text("^a$") | {"not": {"minLength": 1}}
    matcher = after(sentencepiece, compiler.compile(json=schema), '"a')
    assert compute_masks([matcher]) == [None]
    assert matcher.error == "no text can satisfy it" and not matcher.is_complete()


@pytest.mark.parametrize(
    "case", ["set of strings", "set of objects", "set of anything", "discriminated", "many keys"]
)
def test_a_mask_has_just_the_tokens_that_are_accepted(case, smollm2):
    """On a real vocabulary, whose tokens close several values at once."""
    schema, (value, *_), _ = CASES[case]
    matcher = compiler_for(smollm2).compile(json=schema)
    closing = [it for it in range(len(smollm2)) if set(smollm2.token_bytes(it)) & set(b'"]},')]
    for token_id in smollm2.encode(spelt(value)):
        ids, wide = set(allowed(matcher).tolist()), matcher.state.compute_bitmask()
        for other in (it for it in closing if wide[it // 8] >> it % 8 & 1):
            assert matcher.copy().accept(other) == (other in ids), smollm2.token_bytes(other)
        assert matcher.accept(token_id)


def tagged_with(schema, begin):
    structure = {"begin": begin, "schema": schema, "end": "</f>"}
    return {"structural_tag": {"structures": [structure], "triggers": [begin[:11]]}}


@pytest.mark.parametrize(
    ("constraint", "frame"),
    [
        ({"json": of(set[int]), "reasoning": "optional"}, "%s"),
        ({"json": of(set[int]), "reasoning": "optional"}, "<think>[1, 1]</think>\n%s"),
        ({"json": of(set[int]), "reasoning": "started"}, "[1, 1]</think>%s"),
        ({"json": of(set[int]), "answer_prefix": "It is "}, "It is %s"),
        (tagged_with(of(set[int]), "<tool_call>"), "[1, 1]<tool_call>[1]</f><tool_call>%s</f>"),
        (tagged_with(of(set[int]), "<function=abc>"), "<function=abc>%s</f> [1, 1]"),
    ],
)
def test_a_value_is_watched_wherever_it_begins(constraint, frame, tagged, sentencepiece):
    for tokenizer in (tagged, sentencepiece):
        matcher = compiler_for(tokenizer).compile(**constraint)
        assert can_write(tokenizer, matcher, frame % "[1, 2]")
        assert not can_write(tokenizer, matcher, frame % "[1, 1]")


def test_a_schema_cannot_multiply_itself(compiler):
    def twice(index):
        return {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}] * 2}

    links = {f"d{index}": twice(index) for index in range(30)} | {"d30": {"not": INTEGER}}
    with pytest.raises(VLLMValidationError, match="too often, to be checked"):
        compiler.compile(json={"$ref": "#/$defs/d0", "$defs": links})


def test_what_would_take_the_validator_too_much_is_refused(compiler):
    nested = record(a=INTEGER)
    for _ in range(28):
        nested = {"unevaluatedProperties": False, "anyOf": [nested]}
    with pytest.raises(VLLMValidationError, match="too often, to be checked"):
        compiler.compile(json=nested)
    long = {f"p{index}": text(f"(?=a).{{0,{2000 + index}}}") for index in range(300)}
    with pytest.raises(VLLMValidationError, match="patterns take over 64 MiB"):
        compiler.compile(json=record(**long))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"not": {"pattern": r"^(a*)*\1(?=b)$"}}, '"' + "a" * 60 + '"'),
        ({"patternProperties": {r"^(a*)*\1(?=b)|a$": False}}, '{"' + "a" * 60 + '":1}'),
        (
            {"not": {"const": 1}, "allOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}}]},
            "[" * 60 + "]" * 60,
        ),
        ({"not": {"const": 1}, "items": {"$ref": "#"}}, "[" * 1500 + "]" * 1500),
        ({"uniqueItems": True}, "[" + '{"a":' * 700 + "1" + "}" * 700 + "]"),
    ],
    ids=["backtracking", "backtracking on a key", "doubling", "deep", "deep in a set"],
)
def test_a_check_that_takes_too_much_work_fails_its_choice(schema, value, compiler, sentencepiece):
    matcher = compiler.compile(json=schema)
    ids = sentencepiece.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in value.encode()])
    assert not all(map(matcher.accept, ids))
    assert "too much work" in matcher.error and not matcher.is_complete()


SCALARS = [None, True, 0, 1, 2, -3, 1.5, "", "a", "b", "ab", "ba"]


def random_value(rng, depth=0):
    if depth < 2 and rng.random() < 0.3:
        return [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    if depth < 2 and rng.random() < 0.5:
        return {key: random_value(rng, depth + 1) for key in rng.sample("abc", rng.randint(0, 3))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=0):
    """It lists all three properties or none, so that closing an object changes nothing."""

    def inner():
        return rng.random() < 0.7 if rng.random() < 0.1 else random_schema(rng, depth + 1)

    def names():
        return rng.sample("abc", rng.randint(0, 2))

    counts = itertools.product(("min", "max"), ("Length", "Items", "Properties", "Contains"))
    makers = {
        "type": lambda: rng.choice(["object", "array", "string", "number", ["integer", "null"]]),
        "enum": lambda: [random_value(rng, 1) for _ in range(4)],
        "const": lambda: random_value(rng),
        "required": names,
        "uniqueItems": lambda: True,
        "pattern": lambda: rng.choice(["^a", "^(?!a)[ab]$", "^(?=.*b)[ab]{2}$", r"a\b"]),
        "dependentRequired": lambda: {"a": names()},
        "multipleOf": lambda: rng.choice([2, 0.5, 1.5]),
        **dict.fromkeys(map("".join, counts), lambda: rng.randint(0, 2)),
        **dict.fromkeys(("minimum", "exclusiveMaximum"), lambda: rng.choice([0, 1, 1.5, -3])),
    }
    if depth < 2:
        makers |= dict.fromkeys(("items", "additionalProperties", "not", "contains"), inner)
        makers |= dict.fromkeys(("if", "then", "else", "propertyNames"), inner)
        makers |= dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), inner)
        lists = ("allOf", "anyOf", "oneOf", "prefixItems")
        makers |= dict.fromkeys(lists, lambda: [inner(), inner()])
        makers["properties"] = lambda: {name: inner() for name in "abc"}
        makers["dependentSchemas"] = lambda: {"b": inner()}
        makers["patternProperties"] = lambda: {
            it: inner() for it in rng.sample(["^a$", "[ab]", "c"], 2)
        }
        makers["$ref"] = lambda: "#/$defs/x"
    keywords = rng.sample([*makers, "type", "type"], rng.randint(1, 6 - 2 * depth))
    schema = {keyword: makers[keyword]() for keyword in keywords}
    return schema | ({"$defs": {"x": random_schema(rng, 2)}} if depth == 0 else {})


@pytest.mark.fuzz
def test_a_value_can_be_written_just_if_it_is_valid(compiler, sentencepiece):
    verdicts = []
    for seed in range(examples(60)):
        rng = random.Random(seed)
        schema = random_schema(rng)
        try:
            matcher = compiler.compile(json=schema)
        except VLLMValidationError as error:
            assert "can satisfy it" in str(error), (seed, schema)
            matcher = None
        for value in (random_value(rng) for _ in range(20)):
            verdicts.append(bool(matcher) and is_taken(sentencepiece, matcher, spelt(value)))
            assert verdicts[-1] == REFERENCE(schema).is_valid(value), (seed, schema, value)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.fuzz
def test_a_pattern_with_assertions_is_exact(compiler, sentencepiece):
    pieces = ["a", "b", r"\.", ".", "[ab]", ".*", "a*", "a+", "$", "|", r"\b"]
    for seed in range(examples(100)):
        rng = random.Random(seed)
        ahead = "".join(rng.choices(pieces, k=rng.randint(1, 3)))
        pattern = rf"^(?{rng.choice('=!')}{ahead})[ab.\n]*$"
        try:
            matcher = compiler.compile(json=text(pattern))
        except VLLMValidationError as error:
            assert "can satisfy it" in str(error), pattern
            matcher = None
        for _ in range(8):
            sample = "".join(rng.choices("aab.\n", k=rng.randint(0, 4)))
            is_valid = bool(re.search(pattern.replace("$", r"\Z"), sample))
            is_written = bool(matcher) and is_taken(sentencepiece, matcher, spelt(sample))
            assert is_written == is_valid, (seed, pattern, sample)


@pytest.mark.fuzz
@pytest.mark.parametrize(
    ("name", "parse", "pieces"),
    [
        ("date", datetime.date.fromisoformat, None),
        ("ipv6", ipaddress.IPv6Address, ["1:", "ab:", "0:0:0:", ":", "::", "f", "1.2.3.4"]),
    ],
)
def test_a_format_agrees_with_python(name, parse, pieces, compiler, sentencepiece):
    matcher, rng = compiler.compile(json=STRING | {"format": name}), random.Random(0)
    for _ in range(examples(300)):
        year, month = (
            rng.randrange(0, 2500, rng.choice([1, 100])),
            rng.choice([2, rng.randrange(14)]),
        )
        date = f"{year:04}-{month:02}-{rng.randrange(28, 33):02}"
        sample = "".join(rng.choices(pieces, k=rng.randint(1, 6))) if pieces else date
        try:
            is_valid = bool(parse(sample))
        except ValueError:
            is_valid = False
        assert is_taken(sentencepiece, matcher, spelt(sample)) == is_valid, sample


@pytest.mark.fuzz
def test_bounds_and_divisors_are_exact(compiler, sentencepiece):
    numbers = [0, 1, -1, 7, 10, 99, 100, -100, 0.5, -0.25, 1.75, 10.125, 2**60, -(2**60), 2**60 + 1]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    for seed in range(examples(60)):
        rng = random.Random(seed)
        schema = {"type": rng.choice(["integer", "number"])}
        schema |= {key: rng.choice(numbers) for key in rng.sample(bounds, rng.randint(0, 2))}
        schema |= {"multipleOf": rng.choice([5, 0.25, 2**20])} if rng.random() < 0.1 else {}
        matcher = compiler.compile(json={"anyOf": [schema, {"type": "null"}]})
        for value in numbers[: -1 if "multipleOf" in schema else None]:
            is_valid = REFERENCE(schema).is_valid(value)
            # A multiple of 0.25 is spelt with two decimals.
            texts = [spelt(value), *([f"{value}0"] if isinstance(value, float) else [])]
            is_written = any(is_taken(sentencepiece, matcher, it) for it in texts)
            assert is_written == is_valid, (schema, value)
