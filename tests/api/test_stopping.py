"""Where an answer ends, with a model that is made to count."""

import pytest

from tests.api.helpers import Scripted, generate_one, greedy

EOS = 2


@pytest.fixture
def ids(tokenizer):
    return tokenizer.encode(" one two three four five")


@pytest.fixture
def count(make_llm, tiny_loaded, ids):
    llm = make_llm(Scripted(tiny_loaded.runner, [*ids, EOS, *ids]))

    def count(max_tokens=11, **fields):
        (choice,) = generate_one(llm, "Count:", greedy(max_tokens, logprobs=0, **fields)).outputs
        assert len(choice.logprobs) == len(choice.token_ids)
        return choice.text, len(choice.token_ids), choice.finish_reason, choice.stop_reason

    return count


def test_eos_is_in_the_ids_and_not_in_the_text(count):
    assert count() == (" one two three four five", 6, "stop", None)
    assert count(6)[2] == "stop"
    assert count(5)[2:] == ("length", None)
    shown = count(include_stop_str_in_output=True, skip_special_tokens=False)
    assert shown[0].endswith("five<|im_end|>")


def test_ignore_eos_leaves_the_callers_stops_in_force(count, ids):
    assert count(ignore_eos=True) == (" one two three four five" * 2, 11, "length", None)
    assert count(ignore_eos=True, stop="five one")[1:] == (7, "stop", "five one")
    assert count(ignore_eos=True, stop_token_ids=[EOS])[1:] == (6, "stop", EOS)


def test_a_stop_token_is_reported_by_its_id(count, ids):
    assert count(stop_token_ids=[ids[2]]) == (" one two", 3, "stop", ids[2])
    assert count(stop_token_ids=[ids[2]], include_stop_str_in_output=True)[0] == " one two three"


def test_a_stop_string_may_span_tokens_and_the_first_to_end_wins(count):
    assert count(stop=["wo three four", "o thr"]) == (" one tw", 3, "stop", "o thr")
    assert count(stop="o thr", include_stop_str_in_output=True)[0] == " one two thr"
    assert count(3, stop="three")[2] == "stop"
    assert count(2, stop="two three") == (" one two", 2, "length", None)


def test_min_tokens_puts_off_every_stop(count, ids):
    assert count(min_tokens=5)[1:3] == (6, "stop")
    assert count(min_tokens=6)[1:3] == (11, "length")
    assert count(min_tokens=1, stop="two")[1] == 2
    assert count(min_tokens=2, stop="two")[1] == 6
    assert count(min_tokens=2, stop_token_ids=[ids[1]])[1] == 6


def test_bad_words_are_banned_whole_and_their_parts_are_not(count):
    assert "two" not in count(bad_words=["two"])[0]
    text = count(bad_words=["two three"])[0]
    assert text.startswith(" one two") and "three" not in text
    assert "one two three" in count(bad_words=["four three", ": one"])[0]


def test_without_detokenize_the_text_is_empty(count):
    assert count(detokenize=False) == ("", 6, "stop", None)


def test_a_stop_string_may_name_a_special_token_that_the_text_hides(
    make_llm, tiny_loaded, tokenizer
):
    script = tokenizer.encode(" one<filename> two<file_sep> three four")
    llm = make_llm(Scripted(tiny_loaded.runner, script))

    def ending(*stop, **fields):
        (choice,) = generate_one(llm, "Count:", greedy(6, stop=list(stop), **fields)).outputs
        return choice.text, len(choice.token_ids), choice.stop_reason

    assert ending("<file_sep>") == (" one two", 4, "<file_sep>")
    assert ending("<file_sep>", "file", "_") == (" one two", 4, "<file_sep>")
    assert ending("wo<file_sep> th") == (" one t", 5, "wo<file_sep> th")
    assert ending("<file_sep> four") == (" one two three four", 6, None)
    assert ending("one two")[1] == 3
    assert ending("<file_sep>", include_stop_str_in_output=True)[0] == " one two"
    assert ending("<file_sep>", skip_special_tokens=False)[0] == " one<filename> two"
    assert ending("<file_sep>", min_tokens=4)[2] is None
