import logging
import re

import pytest

from tests.server.replies import GREEDY, answer
from tests.support.http_client import RESPONSES, Call, wait_until

TIME = r"\d+\.\d{3}s"


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    return lambda: [each.message for each in caplog.records if each.name == "uvicorn.access"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_gives_tokens_and_times(server, lines, stream):
    fields = {"max_tokens": 3, "stream": stream, "cache_salt": f"log {stream}", **GREEDY}
    for cached in (0, 32):
        answer(server.complete(list(range(100, 140)), **fields))
        assert re.fullmatch(
            r'127\.0\.0\.1:\d+ - "POST /v1/completions HTTP/1\.1" 200 '
            f"in=40 cached={cached} out=3 first_token={TIME} total={TIME}",
            lines()[-1],
        )
    assert len(lines()) == 2


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_a_client_that_leaves_is_logged_too(server, lines, stream, status):
    server.runner.hold()
    call = server.complete([5, 6], stream=stream)
    server.runner.wait_for_step()
    if stream:
        assert call.status == 200
    call.close()
    wait_until(lines, "the line")
    assert re.search(f'" {status} in=2 total={TIME} unfinished$', lines()[0])


def test_a_stream_that_fails_says_so(server, lines):
    server.script("Not JSON")
    server.chat("Hi", stream=True, response_format={"type": "json_object"}).events()
    assert re.search('" 200 .* error=400 total=', lines()[0])


def test_what_a_client_sent_is_escaped(server, lines):
    assert server.get('/no%0A"route%25s?a="b', {"X-Forwarded-For": b"a\x1b[2J\x85b"}).error(404)
    assert lines()[0].startswith(r'a\x1b[2J\x85b:0 - "GET /no%0A%22route%25s HTTP/1.1" 404 ')


def test_no_log_holds_a_query_or_the_id_of_a_stored_response(server, lines, caplog):
    caplog.set_level(logging.DEBUG)
    stored = server.post(RESPONSES, {"input": "Hi", "max_output_tokens": 1}).json()
    own, item = stored["id"], stored["output"][0]["id"]
    for path in (f"{RESPONSES}/{own}?key=hunter2", f"/v1//responses/{own}/", f"/x/{item}/y"):
        assert server.get(path).body
    assert Call(server.connect(), "DELETE", f"{RESPONSES}/{own}").json()["deleted"]
    assert len(lines()) == 5 and '"GET /v1/responses/resp_*** HTTP/1.1" 200' in lines()[1]
    assert own[-12:] not in caplog.text and "hunter2" not in caplog.text


def test_chosen_paths_are_left_out(start_server, lines):
    server = start_server(disable_access_log_for_endpoints=["/health"], root_path="/llm")
    assert server.get("/health").status == 200 and server.get("/version").json()
    assert ["/llm/version" in line for line in lines()] == [True]
