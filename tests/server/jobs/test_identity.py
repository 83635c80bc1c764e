"""Every request gets its own answer, and the same answer."""

import asyncio

import openai
import pytest

from tests.server.replies import GREEDY, answer, answers, joined

STORY = "Tell me a long story:"


def with_id(how, request_id):
    if how == "header":
        return {"headers": {"X-Request-Id": request_id}}
    return {"request_id": request_id}


def test_two_long_chats_with_one_id_both_get_the_whole_answer(server):
    fields = {"min_tokens": 1024, "max_tokens": 1024, "temperature": 0, "request_id": "same"}
    server.runner.hold()
    first = server.chat(STORY, **fields)
    server.runner.advance(20)
    second = server.chat(STORY, **fields)
    server.wait_for_requests(2)
    server.runner.release()

    first, second = first.json(), second.json()
    assert first["id"] == second["id"] == "chatcmpl-same"
    assert first["choices"] == second["choices"]
    assert first["usage"]["completion_tokens"] == second["usage"]["completion_tokens"] == 1024


@pytest.mark.parametrize("how", ["body", "header"])
def test_many_gathered_requests_with_one_id_get_their_own_answers(server, how):
    prompts = [f"{STORY} Part {number}." for number in range(12)]
    alone = [answer(server.chat(prompt, max_tokens=12, **GREEDY))["text"] for prompt in prompts]
    naming = {"extra_headers": {"X-Request-Id": "twin"}} if how == "header" else {}
    body = {"ignore_eos": True} | ({"request_id": "twin"} if how == "body" else {})

    async def gathered():
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="unused", http_client=transport
        ) as client:
            return await asyncio.gather(
                *(
                    client.chat.completions.create(
                        model="tiny",
                        messages=[{"role": "user", "content": prompt}],
                        max_tokens=12,
                        temperature=0,
                        extra_body=body,
                        **naming,
                    )
                    for prompt in prompts
                ),
                asyncio.to_thread(release_when_all_are_open),
            )

    def release_when_all_are_open():
        server.wait_for_requests(len(prompts))
        server.runner.release()

    server.runner.hold()
    *replies, _ = asyncio.run(gathered())
    assert len(set(alone)) == len(prompts)
    assert [reply.choices[0].message.content for reply in replies] == alone
    assert {reply.id for reply in replies} == {"chatcmpl-twin"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", ["body", "header"])
def test_dropping_a_request_spares_its_namesake(server, how, stream):
    fields = {"max_tokens": 100, "stream": stream, **GREEDY, **with_id(how, "twin")}
    alone = answer(server.complete("Metals:", **fields))
    server.runner.hold()
    dropped, kept = server.complete("Rivers:", **fields), server.complete("Metals:", **fields)
    server.wait_for_requests(2)
    server.runner.advance(3)
    dropped.close()
    server.wait_for_handlers(1)
    server.runner.release()
    assert answer(kept) == alone


def test_an_id_dropped_in_the_queue_can_be_used_again(start_server):
    server = start_server(max_num_seqs=1)
    server.runner.hold()
    running = server.complete("Long", max_tokens=30, **GREEDY)
    server.runner.advance()
    queued = server.complete("Queued", request_id="again")
    server.wait_for_requests(2)
    queued.close()
    server.wait_for_handlers(1)
    again = server.complete("Queued", request_id="again")
    server.runner.release()
    assert again.json()["id"] == "cmpl-again"
    assert answer(running)["finish_reason"] == "length"


def test_the_header_names_a_request_before_the_body_and_chance(server):
    def id_of(**naming):
        return server.complete("Hi", max_tokens=1, **naming).json()["id"]

    assert id_of(headers={"X-Request-Id": "head"}, request_id="body") == "cmpl-head"
    assert id_of(headers={"X-Request-Id": "猫".encode()}) == "cmpl-猫"
    first, second = id_of(), id_of()
    assert first != second and len(first) == len("cmpl-") + 16


def test_an_id_with_line_breaks_or_other_scripts_breaks_no_header_or_log(start_server, caplog):
    server = start_server(enable_request_id_headers=True, enable_log_requests=True)
    request_id = "猫\r\nSet-Cookie: stolen\n\ndata: [DONE]\u2028"
    with caplog.at_level("INFO"):
        call = server.chat("Hi", max_tokens=2, stream=True, request_id=request_id)
        assert {chunk["id"] for chunk in call.events()} == {f"chatcmpl-{request_id}"}
    assert call.response.headers["x-request-id"].isalnum()
    assert "set-cookie" not in call.response.headers
    assert any("猫" in message for message in caplog.messages)
    assert all(len(message.splitlines()) == 1 for message in caplog.messages)

    echoed = server.get("/health", {"X-Request-Id": "猫".encode()}).response.headers["x-request-id"]
    assert echoed.encode("latin-1").decode() == "猫"


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 3, "n": 2}])
def test_a_reply_is_the_same_alone_in_a_crowd_from_the_cache_and_streamed(server, sampling):
    prompt = " ".join(f"Item {number} is on the list." for number in range(30))
    fields = {"max_tokens": 20, "logprobs": True, "top_logprobs": 3, **sampling}
    cold = server.chat(prompt, cache_salt=f"alone {sampling}", **fields).json()
    warm = server.chat(prompt, cache_salt=f"alone {sampling}", **fields).json()
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 200

    server.runner.hold()
    crowd = [server.chat(f"Other {number}. " * 20, max_tokens=30) for number in range(7)]
    crowded = server.chat(prompt, cache_salt=f"crowd {sampling}", stream=True, **fields)
    server.wait_for_requests(8)
    server.runner.release()
    assert joined([cold]) == joined([warm]) == answers(crowded)
    assert all(map(answer, crowd))


def test_a_prefix_is_not_shared_across_salts_or_after_a_different_block(server):
    def cached(prompt, salt):
        usage = server.complete(prompt, max_tokens=1, cache_salt=salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    prompt = list(range(1000, 1064))
    assert [cached(prompt, "a"), cached(prompt, "b"), cached([7, *prompt[1:]], "a")] == [0, 0, 0]
    assert cached(prompt, "a") >= 48


def test_each_choice_has_its_own_repeatable_random_stream(server):
    def texts(**fields):
        call = server.complete("Invent a word:", temperature=1.2, **fields)
        return [choice["text"] for choice in answers(call)]

    four = texts(n=4, seed=11)
    assert len(set(four)) == 4
    assert four == texts(n=4, seed=11, stream=True) == [texts(seed=11 + i)[0] for i in range(4)]
    assert not set(four) & set(texts(n=4, seed=500))
