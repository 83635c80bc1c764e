"""No stream is silent: it opens at once, and says something while the engine has nothing."""

import threading

import pytest

from tests.support.http_client import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.steered_runner import PATIENCE_SECONDS
from tokenmill.text.grammar.compiler import GrammarCompiler

TURNS = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": TURNS, "max_tokens": 3},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 3},
    RESPONSES: {"input": TURNS, "max_output_tokens": 3},
    MESSAGES: {"messages": TURNS, "max_tokens": 3},
}
COMMENT = b": keep-alive\n"


def post(server, path, **fields):
    shared = {"model": "tiny", "stream": True, "ignore_eos": True}
    return server.post(path, BODIES[path] | shared | fields)


def next_frame(call):
    assert call.status == 200
    lines = []
    while (line := call.response.readline()) != b"\n":
        assert line, "The stream ended."
        lines.append(line)
    return b"".join(lines)


@pytest.mark.parametrize(
    ("path", "opening"),
    [
        (CHAT, b'"delta":{"role":"assistant","content":""}'),
        (COMPLETIONS, None),
        (RESPONSES, b"event: response.created"),
        (MESSAGES, b"event: message_start"),
    ],
)
def test_a_stream_opens_before_the_first_step_ends(server, path, opening):
    server.runner.hold()
    call = post(server, path)
    assert call.status == 200 and (opening is None or opening in next_frame(call))
    call.close()


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_stream_keeps_talking_while_the_engine_is_silent(start_server, path):
    server = start_server(sse_keep_alive_interval=0.01)
    server.runner.hold()
    call = post(server, path)
    for _ in range(6):  # More than any opening has.
        next_frame(call)
    assert server.runner.num_steps == 0
    server.runner.release()
    assert call.body.endswith(b"\n\n") and b'"error":{' not in call.body


def test_the_official_clients_skip_keep_alives(start_server):
    server = start_server(sse_keep_alive_interval=1e-6)
    server.script("Good morning.")
    with server.openai() as openai, server.anthropic() as anthropic:
        with openai.chat.completions.stream(model="tiny", messages=TURNS) as stream:
            assert stream.get_final_completion().choices[0].message.content == "Good morning."
        with openai.responses.stream(model="tiny", input=TURNS) as stream:
            assert stream.get_final_response().output_text == "Good morning."
        with anthropic.messages.stream(model="tiny", messages=TURNS, max_tokens=9) as stream:
            assert stream.get_final_text() == "Good morning."


def test_an_interval_of_zero_sends_none(start_server):
    assert COMMENT not in post(start_server(sse_keep_alive_interval=0), CHAT).body


def test_a_slow_compile_is_not_silent_and_its_refusal_becomes_an_event(start_server, monkeypatch):
    server = start_server(sse_keep_alive_interval=0.01)
    may_go_on, real = threading.Event(), GrammarCompiler.compile

    def slow(*args, **kwargs):
        may_go_on.wait(PATIENCE_SECONDS)
        return real(*args, **kwargs)

    monkeypatch.setattr(GrammarCompiler, "compile", slow)
    call = post(server, CHAT, guided_regex="(")
    assert next_frame(call) == next_frame(call) == COMMENT
    may_go_on.set()
    (event,) = call.events()
    assert (event["error"]["code"], event["error"]["param"]) == (400, "guided_regex")
