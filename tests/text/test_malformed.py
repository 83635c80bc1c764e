"""Whatever JSON stands where messages, tools or a schema belong gets a result or a clear error."""

import copy
import random

import pytest

from tests.support.fuzz import examples
from tests.text.constrained import compiler_for
from tests.text.conversations import TOOLS, WITH_CALLS, named, tool
from tests.text.vocabularies import template
from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.dialect import Dialect

ODD = [None, True, -1, 1.5, "", "tool", "#", "#/0", "(", "\ud83c", [], [[]], [None], {}, {"a": {}}]
KEYWORDS = {
    "oneOf": [{"$ref": "#/properties/b"}, {"type": "object", "properties": {"k": {"const": 1}}}],
    "allOf": [{"required": ["k"], "minProperties": 1, "maxProperties": 2}],
    "propertyNames": {"pattern": "^(?!a)", "format": "uuid"},
    "patternProperties": {"^k$": {"uniqueItems": True, "items": {"enum": [1]}, "maxItems": 3}},
}
REQUEST = {
    "messages": [{"role": "system", "content": [{"type": "text", "text": "Hi"}]}, *WITH_CALLS],
    "tools": [*TOOLS, tool("odd", a=KEYWORDS, b={"type": ["string"], "pattern": "^(?=a)"})],
}


def places(data):
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


@pytest.mark.fuzz
def test_a_damaged_request_is_answered_or_refused(sentencepiece):
    dialect, compiler = Dialect(sentencepiece), compiler_for(sentencepiece)
    sources = [template(name) for name in ("hermes", "llama3", "mistral", "alternating")]
    outcomes = set()
    for seed in range(examples(200)):
        rng, request = random.Random(seed), copy.deepcopy(REQUEST)
        for container, key in rng.sample(list(places(request)), rng.randint(1, 3)):
            container[key] = copy.deepcopy(rng.choice(ODD))
        choice = rng.choice(["auto", "required", named("odd")])
        try:
            turn = dialect.prepare(**request, tool_choice=choice, chat_template=rng.choice(sources))
            if turn.constraint:
                compiler.compile(**turn.constraint)
            outcomes.add("answered")
        except VLLMValidationError as error:
            assert error.parameter and str(error).encode(), seed
            outcomes.add("refused")
    assert outcomes == {"answered", "refused"}
