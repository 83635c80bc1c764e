"""Stored responses: `previous_response_id`, `item_reference`, GET and DELETE."""

import openai
import pytest

from tests.server.apis.responses.test_responses import TOOLS, either_way, post, respond
from tests.server.scripts import EVERY_KIND, prompt_of
from tests.support.http_client import RESPONSES, Call
from tokenmill.server.apis.responses import state

HI = {"role": "user", "content": "Hi"}
STORED_BYTES = "tokenmill:stored_response_bytes"


def short(server, headers=None, **fields):
    return post(server, headers, max_output_tokens=1, **fields)


def reference(item_id):
    return {"type": "item_reference", "id": item_id}


def uses_of(server, response, headers=None):
    """Sends the four requests that need a stored response, one after another."""
    path = f"{RESPONSES}/{response['id']}"
    yield server.get(path, headers)
    yield short(server, headers, previous_response_id=response["id"], stream=True)
    yield short(server, headers, input=[HI, reference(response["output"][0]["id"]), HI])
    yield Call(server.connect(), "DELETE", path, None, headers)


def assert_unknown(server, response, headers=None, words="was not found"):
    errors = [call.error(404) for call in uses_of(server, response, headers)]
    parameters = ["response_id", "previous_response_id", "input[1].id", "response_id"]
    assert [error["param"] for error in errors] == parameters
    assert all(words in error["message"] for error in errors)


@either_way
def test_every_way_to_continue_gives_the_same_prompt(thinker, stream):
    thinker.script(EVERY_KIND)
    first = respond(thinker, stream, tools=TOOLS, instructions="Not carried over.")
    output = [item.model_dump(exclude_none=True) for item in first.output]
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "19"}
        for item in output
        if "call_id" in item
    ]
    ways = [
        {"input": [HI, *output, *results]},
        {"input": results, "previous_response_id": first.id},
        {"input": [HI, *(reference(item["id"]) for item in output), *results]},
        {"input": [HI, *({"id": item["id"]} for item in output), *results]},
    ]
    (prompt,) = {prompt_of(thinker, lambda way=way: short(thinker, **way)) for way in ways}
    assert "Hmm, well." in prompt and "Not carried over." not in prompt
    with thinker.openai() as client:
        counts = {client.responses.input_tokens.count(**way).input_tokens for way in ways}
    assert counts == {len(thinker.tokenizer.encode(prompt, False))}


@either_way
def test_the_sdk_retrieves_and_deletes(thinker, stream):
    thinker.script("Yes.")
    first = respond(thinker, stream, input="First?")
    second = respond(thinker, stream, input="Second?", previous_response_id=first.id)
    assert second.previous_response_id == first.id
    with thinker.openai() as client:
        assert client.responses.retrieve(first.id).model_dump() == first.model_dump()
        with pytest.raises(openai.BadRequestError, match="stream is not supported"):
            client.responses.retrieve(first.id, stream=True)
        client.responses.delete(first.id)
    assert_unknown(thinker, first.model_dump())
    prompt = prompt_of(thinker, lambda: short(thinker, previous_response_id=second.id))
    assert prompt.index("First?") < prompt.index("Second?") and prompt.count("Yes.") == 2


def test_store_false_keeps_nothing(server):
    before = server.metrics()[STORED_BYTES]
    response = short(server, {"X-Request-Id": "mine"}, store=False).json()
    assert (response["id"], response["store"]) == ("resp_mine", False)
    assert server.metrics()[STORED_BYTES] == before
    assert_unknown(server, response)


def test_a_caller_cannot_choose_a_stored_id(server):
    calls = [short(server, {"X-Request-Id": "mine"}), short(server, request_id="mine")]
    ids = {call.json()["id"] for call in calls}
    assert len(ids) == 2 and all(len(bytes.fromhex(it.removeprefix("resp_"))) == 16 for it in ids)


def test_one_key_cannot_reach_the_responses_of_another(start_server):
    server = start_server(api_key=["one", "two"])
    response = short(server, {"x-api-key": "one"}).json()
    assert_unknown(server, response, {"x-api-key": "two"})
    assert all(call.json(401) for call in uses_of(server, response))
    owners = uses_of(server, response, {"authorization": "Bearer one"})
    assert all(call.body and call.status == 200 for call in owners)


def test_the_store_can_be_switched_off(start_server):
    server = start_server(response_store_bytes=0)
    response = short(server, store=True).json()
    assert response["store"] is False
    assert_unknown(server, response, words="stores no responses")


def test_the_store_keeps_to_its_size(start_server):
    server = start_server(response_store_bytes=30_000)
    first, *_, last = (short(server, metadata={"a": "x" * 10_000}).json() for _ in range(3))
    assert short(server, metadata={"a": "x" * 30_000}).json()["store"] is False
    metrics = server.metrics()
    assert 20_000 < metrics[STORED_BYTES] <= 30_000
    assert metrics["tokenmill:stored_responses"] == 2
    assert metrics["tokenmill:evicted_responses_total"] == 1
    assert_unknown(server, first)
    assert server.get(f"{RESPONSES}/{last['id']}").json() == last


def test_each_turn_of_a_chain_costs_the_same_memory(server):
    server.script("Yes.")
    previous, sizes = None, []
    for _ in range(12):
        previous = post(server, input="word " * 50, previous_response_id=previous).json()["id"]
        sizes.append(server.metrics()[STORED_BYTES])
    assert sizes[-1] - sizes[-2] == pytest.approx(sizes[1] - sizes[0], abs=20)


def test_a_chain_has_a_greatest_length(server, monkeypatch):
    monkeypatch.setattr(state, "MAX_CHAIN_LENGTH", 2)
    second = short(server, previous_response_id=short(server).json()["id"]).json()
    assert "2 responses" in short(server, previous_response_id=second["id"]).error()["message"]


def test_stored_items_count_towards_the_size_of_a_body(start_server):
    server = start_server(max_body_bytes=5000)
    server.script("word " * 100)
    item = reference(post(server).json()["output"][0]["id"])
    assert "--max-body-bytes" in short(server, input=[item] * 20).error()["message"]
    unseen = [HI, {"type": "reasoning", "encrypted_content": "x" * 3000}, HI]
    first = short(server, input=unseen).json()
    second = short(server, input=unseen, previous_response_id=first["id"]).json()
    assert (
        short(server, previous_response_id=second["id"]).error()["param"] == "previous_response_id"
    )


@pytest.mark.parametrize("change", ["ffff", "-001", "zzzz"])
def test_an_item_that_a_response_does_not_have_is_not_found(server, change):
    item_id = short(server).json()["output"][0]["id"]
    assert short(server, input=[reference(item_id[:-4] + change)]).error(404)


def test_a_response_that_failed_is_not_stored(server):
    server.script("Not JSON")
    failed = post(server, stream=True, text={"format": {"type": "json_object"}}).named_events()[-1]
    assert (failed["type"], failed["response"]["store"]) == ("response.failed", False)
    assert server.get(f"{RESPONSES}/{failed['response']['id']}").error(404)
