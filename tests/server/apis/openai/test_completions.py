from types import SimpleNamespace

import pytest

from tests.server.replies import GREEDY, WITH_USAGE, answer, answers, joined
from tokenmill.api.stream import Mailbox


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of this route.
def test_the_official_client_reads_plain_and_streamed_replies(server):
    with server.openai() as client:
        fields = {"model": "tiny", "prompt": "The sky is", "temperature": 0, "logprobs": 2}
        plain = client.completions.create(**fields)
        chunks = list(client.completions.create(**fields, **WITH_USAGE))
    assert (plain.object, plain.model) == ("text_completion", "tiny")
    assert plain.system_fingerprint == server.llm.info.fingerprint
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens) == (3, 16)
    assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == plain.choices[0].text
    assert (chunks[-1].choices, chunks[-1].usage) == ([], plain.usage)


def test_the_four_forms_of_a_prompt_agree(server):
    texts = ["red", "green grass"]
    ids = [server.tokenizer.encode(text) for text in texts]
    singly = [answer(server.complete(text, **GREEDY)) for text in texts]
    assert singly == [answer(server.complete(prompt, **GREEDY)) for prompt in ids]
    assert singly == answers(server.complete(texts, **GREEDY))
    assert singly == answers(server.complete(ids, **GREEDY))


def test_indices_and_usage_with_several_prompts_and_choices(server):
    fields = {"n": 2, "seed": 1, "max_tokens": 5, "ignore_eos": True}
    plain = server.complete(["red", "green"], **fields).json()
    chunks = server.complete(["red", "green"], **fields, **WITH_USAGE).events()
    assert [choice["index"] for choice in plain["choices"]] == [0, 1, 2, 3]
    assert joined(chunks) == joined([plain])
    assert joined([plain])[2:] == answers(server.complete("green", **fields))
    assert [len(chunk["choices"]) for chunk in chunks] == [1] * (len(chunks) - 1) + [0]
    assert chunks[-1]["usage"] == plain["usage"]
    assert plain["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 20,
        "total_tokens": 22,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_each_choice_of_a_stream_ends_once_with_its_own_reason(server):
    server.script("One. Two", "No stop here at all " * 5, "Done")
    call = server.complete("Hi", n=4, seed=0, max_tokens=12, stop=["."], stream=True)
    endings = [(choice["finish_reason"], choice["stop_reason"]) for choice in answers(call)]
    assert endings == [("stop", "."), ("length", None), ("stop", None), ("stop", ".")]


@pytest.mark.parametrize(("max_tokens", "text"), [(9, " four "), (2, " four five")])
def test_the_start_of_a_stop_string_is_held_back_and_released(server, max_tokens, text):
    server.script(" four five six seven")
    fields = {"stop": ["five six"], "max_tokens": max_tokens}
    plain = answer(server.complete("one two three", **fields))
    assert plain["text"] == text
    assert answer(server.complete("one two three", stream=True, **fields)) == plain


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["The sky is", "def f():\n"])
def test_prompt_and_text_join_into_the_decode_of_all_ids(server, prompt, stream):
    server.script("  blue, I think")
    text = answer(server.complete(prompt, stream=stream))["text"]
    (choice,) = server.complete(prompt, return_token_ids=True).json()["choices"]
    ids = choice["prompt_token_ids"] + choice["token_ids"]
    assert prompt + text == server.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("length", [6, 300])
def test_echo_scores_every_token_as_evaluators_expect(server, length):
    prompt = list(range(500, 500 + length))
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    plain = answer(server.complete([prompt], **fields))
    assert answer(server.complete([prompt], stream=True, **fields)) == plain
    lists = plain["logprobs"]
    assert {len(values) for values in lists.values()} == {length + 1}
    assert lists["token_logprobs"][0] is None and lists["top_logprobs"][0] is None
    assert lists["token_logprobs"][-1] == max(lists["top_logprobs"][-1].values())
    assert plain["text"] == "".join(lists["tokens"])
    assert plain["text"].startswith(server.tokenizer.decode(prompt))
    for token, offset in zip(lists["tokens"], lists["text_offset"], strict=True):
        assert plain["text"].startswith(token, offset)


def test_a_prompt_scores_as_it_did_when_it_was_generated(server):
    fields = {"logprobs": 0, "return_token_ids": True}
    (made,) = server.complete("Hi", seed=5, ignore_eos=True, **fields).json()["choices"]
    ids = made["prompt_token_ids"] + made["token_ids"]
    scored = server.complete(ids, echo=True, max_tokens=0, **fields).json()
    assert scored["usage"]["completion_tokens"] == 0
    logprobs = scored["choices"][0]["logprobs"]["token_logprobs"]
    assert logprobs == [None, *made["logprobs"]["token_logprobs"]]


def test_tokens_with_one_text_do_not_hide_the_best_logprob(server):
    halves = [i for i in range(400) if server.tokenizer.token_text(i) == "\ufffd"][:5]
    fields = {"logprob_token_ids": halves, "allowed_token_ids": halves, "max_tokens": 1, **GREEDY}
    by_id = answer(server.complete("Hi", return_tokens_as_token_ids=True, **fields))["logprobs"]
    by_text = answer(server.complete("Hi", **fields))["logprobs"]
    assert set(by_id["top_logprobs"][0]) == {f"token_id:{token}" for token in halves}
    assert by_text["top_logprobs"] == [{"\ufffd": max(by_id["top_logprobs"][0].values())}]


@pytest.mark.parametrize("echo", [False, True])
def test_listed_tokens_alone_ask_for_logprobs_and_an_empty_list_does_not(server, echo):
    fields = {"max_tokens": 2, "echo": echo, "return_tokens_as_token_ids": True, **GREEDY}
    listed = answer(server.complete("Hi", logprob_token_ids=[5], **fields))
    assert ["token_id:5" in top for top in listed["logprobs"]["top_logprobs"]] == [True, True]
    unlisted = answer(server.complete("Hi", logprob_token_ids=[], **fields))
    assert unlisted == listed | {"logprobs": {}}


def test_prompt_logprobs_are_keyed_by_token_id(server):
    (choice,) = server.complete([10, 2000, 3000], prompt_logprobs=1).json()["choices"]
    first, second, _ = choice["prompt_logprobs"]
    assert first is None
    assert second["2000"]["decoded_token"] == server.tokenizer.token_text(2000)
    assert min(entry["rank"] for entry in second.values()) == 1


def test_a_logprob_of_minus_infinity_is_floored(server):
    fields = {
        "guided_choice": ["a"],
        "logprob_token_ids": [5000],
        "return_tokens_as_token_ids": True,
    }
    top = answer(server.complete("Hi", **fields))["logprobs"]["top_logprobs"]
    assert top[0]["token_id:5000"] == -9999.0


@pytest.mark.parametrize(("side", "kept"), [(None, [13, 14]), ("right", [10, 11])])
def test_truncation(server, side, kept):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    (choice,) = server.complete([10, 11, 12, 13, 14], **fields).json()["choices"]
    assert choice["prompt_token_ids"] == kept


def test_output_is_shortened_when_only_the_sum_overflows_the_context(server):
    reply = server.complete([5] * 2040, max_tokens=100, **GREEDY).json()
    assert reply["usage"]["completion_tokens"] == 8
    assert reply["choices"][0]["finish_reason"] == "length"


def test_null_and_unknown_fields_are_as_if_absent(server):
    names = ("model", "max_tokens", "n", "stop", "logprobs", "stream", "top_p", "logit_bias")
    with_nulls = server.complete("Hi", **dict.fromkeys(names), novelty={"a": [1]}, **GREEDY)
    assert answer(with_nulls) == answer(server.complete("Hi", **GREEDY))


def test_logit_bias_may_exceed_a_hundred(server):
    def first_token(bias):
        call = server.complete("Hi", logit_bias=bias, return_token_ids=True, max_tokens=1, **GREEDY)
        return call.json()["choices"][0]["token_ids"][0]

    assert first_token({"1000": 500, "2000": 200}) == 1000
    assert first_token({"1000": 200, "2000": 500}) == 2000


def test_the_models_defaults_fill_only_what_a_request_omits(server, monkeypatch):
    defaults = {"temperature": 0.0, "max_tokens": 3}
    for name, value in defaults.items():
        monkeypatch.setitem(server.llm.model_config.default_sampling, name, value)
    greedy = answer(server.complete("Hi", **GREEDY))
    assert answer(server.complete("Hi", temperature=None, ignore_eos=True)) == greedy
    assert answer(server.complete("Hi", temperature=2, seed=1, ignore_eos=True)) != greedy
    assert server.complete("Hi").json()["usage"]["completion_tokens"] == 16
    assert server.chat("Hi").json()["usage"]["completion_tokens"] == 3


def test_a_lower_priority_runs_first_and_the_header_wins(start_server):
    server = start_server(max_num_seqs=1)
    order = []
    observer = SimpleNamespace(on_step=lambda _: None, on_finish=lambda r: order.append(r.label))
    server.llm.add_observer(observer)
    server.runner.hold()
    calls = [server.complete("Hi", max_tokens=1, request_id="running")]
    server.runner.wait_for_step()
    for name, priority, headers in (
        ("c", 2, {}),
        ("b", 1, {}),
        ("a", 9, {"X-Vllm-Priority": "-1"}),
    ):
        calls.append(server.complete("Hi", headers, request_id=name, priority=priority))
        server.wait_for_requests(len(calls))
    server.runner.release()
    assert all(map(answer, calls))
    assert order == ["cmpl-running", "cmpl-a", "cmpl-b", "cmpl-c"]


def test_a_plain_request_does_not_wake_the_loop_at_each_step(server, monkeypatch):
    deliveries, put = [], Mailbox.put
    monkeypatch.setattr(Mailbox, "put", lambda *args: (deliveries.append(1), put(*args)))
    assert answer(server.complete("Hi", max_tokens=50, **GREEDY))["finish_reason"] == "length"
    assert len(deliveries) == 1
