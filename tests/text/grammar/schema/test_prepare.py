"""Schemas in the shapes that pydantic, zod and OpenAPI give, judged by an independent validator."""

import datetime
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
from tokenmill.text.grammar.schema.patterns import without_look_around
from tokenmill.text.grammar.schema.prepare import loosen_schema
from tokenmill.text.grammar.schema.probes import can_match_all

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ID = "123e4567-e89b-42d3-a456-426614174000"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: Annotated["Cat | Dog", pydantic.Field(discriminator="kind")] | None = None


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def text(pattern):
    return STRING | {"pattern": pattern}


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
        [{"kind": "dog", "friend": {"kind": "dog", "friend": {"kind": "cat"}}}],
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
    "set of strings": (of(set[str]), [["a"]], [["a", "a"]]),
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
    "few keys": (record(a=INTEGER, b=INTEGER) | {"maxProperties": 5}, [{"a": 1, "b": 1}], []),
}


@pytest.fixture(scope="module")
def compiler(sentencepiece):
    return compiler_for(sentencepiece)


def random_value(tokenizer, matcher, rng):
    """Walks the masks, and likes whatever ends a value. No path may lead to a dead end."""
    endings = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in b'"]}@'])
    matcher, output = matcher.copy(), []
    while EOS_IDS[0] not in (ids := allowed(matcher).tolist()):
        preferred = [id_ for id_ in endings if id_ in ids] if rng.random() < 0.3 else []
        output.append(rng.choice(preferred or ids[:70]))
        assert matcher.accept(output[-1]), matcher.error
    return json.loads(tokenizer.decode(output))


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_a_generated_schema_is_usable_and_its_outputs_are_valid(
    schema, good, bad, compiler, sentencepiece
):
    matcher, rng = compiler.compile(json=schema), random.Random(1)
    assert [it for it in good + bad if can_write(sentencepiece, matcher, json.dumps(it))] == good
    for _ in range(5):
        jsonschema.validate(random_value(sentencepiece, matcher, rng), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (text(r"a(?=b)"), "look-around"),
        ({"uniqueItems": True, "minItems": 2}, "uniqueItems"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"if": INTEGER, "then": {"minimum": 1}}, '"if"'),
        ({"not": INTEGER}, '"not"'),
        ({"$ref": "#/nowhere"}, "does not exist"),
        ({"type": "float"}, "Invalid type: float"),
        ({"patternProperties": {"a": INTEGER, "b": STRING}}, "patternProperty"),
    ],
)
def test_what_cannot_be_narrowed_is_refused_by_name_or_loosened_for_a_tool(schema, cause, compiler):
    with pytest.raises(VLLMValidationError, match=cause):
        compiler.compile(json=schema)
    assert compiler.compile(json=loosen_schema(schema, "tool")).error is None


def test_a_schema_cannot_multiply_itself(compiler):
    keys = {"enum": [str(number) for number in range(5000)]}
    schema = {"propertyNames": keys, "additionalProperties": {"const": "a" * 100_000}}
    with pytest.raises(VLLMValidationError, match="limit of 1,048,576 characters"):
        compiler.compile(json=schema)


def random_schema(rng, depth=0):
    """Mostly well formed, from every keyword that is rewritten."""

    def inner():
        return random_schema(rng, depth + 1)

    def names():
        return rng.sample("abc", rng.randint(0, 3))

    makers = {
        "type": lambda: rng.choice(["object", "object", "array", "string", ["integer", "null"]]),
        "enum": lambda: rng.sample(["a", "b", 1, 2, None], 2),
        "required": names,
        "uniqueItems": lambda: True,
        "pattern": lambda: rng.choice(["^a", "^(?!a)[ab]$", "^(?=.*b)[ab]{2}$"]),
        "format": lambda: rng.choice(["path", "uuid4"]),
        "maxProperties": lambda: rng.randint(0, 3),
        "propertyNames": lambda: rng.choice([STRING, {"enum": names()}, {"pattern": "^[ab]$"}]),
    }
    if depth < 2:
        makers |= dict.fromkeys(("items", "additionalProperties", "not"), inner)
        makers |= dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: [inner(), inner()])
        makers["properties"] = lambda: {name: inner() for name in names()}
        makers["patternProperties"] = lambda: {rng.choice(["^a$", "^b"]): inner()}
        makers["$ref"] = lambda: "#/$defs/x"
    keywords = rng.sample([*makers, "type", "type"], rng.randint(1, 4))
    schema = {keyword: makers[keyword]() for keyword in keywords}
    return schema | ({"$defs": {"x": random_schema(rng, 2)}} if depth == 0 else {})


@pytest.mark.fuzz
def test_any_schema_is_refused_or_gives_valid_outputs(compiler, sentencepiece):
    num_compiled = 0
    for seed in range(examples(80)):
        rng = random.Random(seed)
        schema = random_schema(rng)
        try:
            matcher = compiler.compile(json=schema)
        except VLLMValidationError:
            continue
        num_compiled += 1
        value = random_value(sentencepiece, matcher, rng)
        assert jsonschema.Draft202012Validator(schema).is_valid(value), (seed, schema, value)
    assert num_compiled > 25


@pytest.mark.fuzz
def test_a_restated_pattern_allows_no_more_than_the_original():
    """Python's `re` has no nested classes, so llguidance judges the restated patterns."""
    pieces = ["a", "b", r"\.", ".", "[ab]", ".*", "a*", "$", "|"]
    for seed in range(examples(100)):
        rng = random.Random(seed)
        ahead = "".join(rng.choices(pieces, k=rng.randint(1, 3)))
        pattern = f"^(?{rng.choice('=!')}{ahead})[ab.]*$"
        for _ in range(4):
            sample = "".join(rng.choices("ab.", k=rng.randint(0, 3)))
            if can_match_all([*without_look_around(pattern), f"^{re.escape(sample)}$"]):
                assert re.search(pattern, sample), (seed, pattern, sample)
