"""schemathesis against the server's own OpenAPI document, with a fixed seed."""

from collections import Counter

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support import fuzz
from tests.support.http_client import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.live_server import MODEL_NAME, live_server
from tokenmill.server.apis.openai.chat import CHAT_COMPLETIONS
from tokenmill.server.apis.operations import STATUS
from tokenmill.server.http.openapi import openapi_document

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
HI = [{"role": "user", "content": "Hi"}]
VALID = {
    CHAT: {"messages": HI},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"model": MODEL_NAME, "messages": HI, "max_tokens": 2},
}


def examples(count):
    return hypothesis.settings(
        max_examples=fuzz.examples(count),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@pytest.fixture(scope="module")
def fuzzed(tiny_loaded):
    options = {"override_generation_config": {"max_new_tokens": 2}}
    with live_server(tiny_loaded, enable_tokenizer_info_endpoint=True, **options) as server:
        yield server


@pytest.fixture(scope="module")
def schema(fuzzed):
    return schemathesis.openapi.from_dict(fuzzed.get("/openapi.json").json())


def test_the_document_is_valid_and_says_what_needs_a_key(schema, fuzzed):
    schema.validate()
    document = openapi_document([CHAT_COMPLETIONS, *STATUS], has_keys=True)
    assert document["paths"][CHAT]["post"]["security"] == [{"bearer": []}, {"header": []}]
    assert "security" not in document["paths"]["/health"]["get"]
    assert "security" not in schema.raw_schema["paths"][CHAT]["post"]


@pytest.mark.fuzz
@pytest.mark.parametrize("mode", list(GenerationMode))
def test_no_route_fails_or_departs_from_the_document(schema, fuzzed, mode):
    for result in schema.get_all_operations():
        operation = result.ok()
        if mode is GenerationMode.NEGATIVE and not operation.body:
            continue

        @examples(25)
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def check(case):
            case.call_and_validate(base_url=fuzzed.url, checks=CHECKS)

        check()


@pytest.mark.fuzz
@pytest.mark.parametrize("path", VALID)
def test_one_generated_field_at_a_time(schema, fuzzed, path):
    """A wholly random body is refused at its first fault, and never reaches the engine."""
    operation, statuses = schema[path]["POST"], Counter()

    @examples(35)
    @hypothesis.given(operation.as_strategy(), st.booleans())
    def check(case, stream):
        for name, value in case.body.items():
            one = operation.Case(body={**VALID[path], "stream": stream, name: value})
            response = one.call_and_validate(base_url=fuzzed.url, checks=CHECKS)
            statuses[response.status_code] += 1

    check()
    assert statuses[200] > 20 and statuses[400] > 5
