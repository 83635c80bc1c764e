import random

import pytest
import tokenizers

from tests.text.vocabularies import load, random_text, sentencepiece_folder
from tokenmill.text.tokenizer.detokenizer import Detokenizer

NAMES = ["smollm2", "gpt2", "sentencepiece", "t5"]


def stream(tokenizer, prompt, ids, min_tokens=0, **options):
    """The chunks, the stop string that matched, and how many tokens were used."""
    detokenizer = Detokenizer(tokenizer, prompt, **options)
    chunks, stop, count = [], None, 0
    while count < len(ids) and stop is None:
        stop = detokenizer.push(ids[count], may_stop=count >= min_tokens)
        chunks.append(detokenizer.take())
        count += 1
    detokenizer.finish()
    return [*chunks, detokenizer.take()], stop, count


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def library(tokenizer):
    return tokenizers.Tokenizer.from_str(tokenizer.to_json())


@pytest.mark.parametrize("name", NAMES)
def test_prompt_plus_text_is_the_decode_of_all_ids(name, loaded):
    tokenizer, rng = loaded[name], random.Random(2)
    decode = library(tokenizer).decode
    for _ in range(400):
        prompt, ids = tokenizer.encode(random_text(rng, 3)), plain(tokenizer, random_text(rng))
        skip = rng.random() < 0.5
        chunks, _, _ = stream(tokenizer, prompt, ids, skip_special_tokens=skip)
        assert decode(prompt, skip) + "".join(chunks) == decode(prompt + ids, skip)


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_invalid_utf8_is_replaced_as_in_a_plain_decode(name, loaded):
    tokenizer, rng = loaded[name], random.Random(3)
    decode = library(tokenizer).decode
    partial = [id_ for id_ in range(len(tokenizer)) if "\ufffd" in tokenizer.token_text(id_)]
    for _ in range(500):
        ids = rng.choices([*partial, *range(400)], k=12)
        assert "".join(stream(tokenizer, [50], ids)[0]) == decode(ids)


def test_a_bad_fallback_byte_spoils_no_character_beside_it(sentencepiece):
    ids = sentencepiece.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in b"\n\xff\xc3\xa9"])
    assert "".join(stream(sentencepiece, [1], ids)[0]) == sentencepiece.decode(ids) == "\n\ufffdé"


@pytest.mark.parametrize("name", ["smollm2", "sentencepiece"])
def test_part_of_a_character_shows_only_if_the_text_ends_there(name, loaded):
    tokenizer = loaded[name]
    ids = plain(tokenizer, "a🦉")
    for length in range(len(ids) + 1):
        chunks, _, _ = stream(tokenizer, [], ids[:length])
        assert "\ufffd" not in "".join(chunks[:-1])
        assert "".join(chunks) == library(tokenizer).decode(ids[:length])


def test_a_character_that_the_prompt_began_is_completed(smollm2):
    ids = plain(smollm2, "a🦉b")
    assert "".join(stream(smollm2, ids[:2], ids[2:])[0]) == "🦉b"
    assert "".join(stream(smollm2, ids[:2], ids[-1:])[0]) == "b"


def test_the_first_space_stays_unless_nothing_precedes_it(sentencepiece):
    blue = plain(sentencepiece, "blue")
    assert "".join(stream(sentencepiece, sentencepiece.encode("The sky is"), blue)[0]) == " blue"
    assert "".join(stream(sentencepiece, sentencepiece.encode(""), blue)[0]) == "blue"


@pytest.mark.parametrize(("spaces", "text"), [(True, " <s> </s>"), (False, " <s></s>")])
def test_spaces_between_special_tokens(spaces, text, tmp_path):
    tokenizer = load(sentencepiece_folder(tmp_path, {"decoder": None}))
    options = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
    assert "".join(stream(tokenizer, [270], [1, 2], **options)[0]) == text


def slow_stop(tokenizer, ids, stops, include_stop, min_tokens):
    """The rule, applied by decoding everything again after each token."""
    old = ""
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count], skip_special_tokens=True).rstrip("\ufffd")
        for end in range(len(old) + 1, len(text) + 1):
            for stop in stops:
                if count > min_tokens and text[:end].endswith(stop):
                    return text[: end if include_stop else end - len(stop)], stop, count
        old = text
    return old, None, len(ids)


@pytest.mark.parametrize("name", ["smollm2", "sentencepiece"])
def test_stop_strings_follow_the_rule(name, loaded):
    tokenizer, rng = loaded[name], random.Random(4)
    num_stopped = 0
    for _ in range(600):
        text = random_text(rng).replace("\ufffd", "") + "."
        ids = plain(tokenizer, text)
        source = text + random_text(rng).replace("\ufffd", "")
        starts = rng.choices(range(len(source)), k=rng.randint(1, 4))
        stops = [source[start : start + rng.randint(1, 9)] for start in starts]
        # The rule here sees only the text that is shown.
        hidden = [tokenizer.added_tokens[token] for token in tokenizer.skipped_ids]
        stops = [stop for stop in stops if not any(name in stop for name in hidden)]
        include_stop, min_tokens = rng.random() < 0.5, rng.choice([0, 0, 3, 8])
        chunks, stop, count = stream(
            tokenizer, [], ids, min_tokens, stop=stops, include_stop=include_stop
        )
        expected = slow_stop(tokenizer, ids, stops, include_stop, min_tokens)
        assert ("".join(chunks), stop, count) == expected, (text, stops)
        num_stopped += stop is not None
    assert 200 < num_stopped < 550


@pytest.mark.parametrize(
    ("stops", "text", "matched"),
    [
        (["one two three", "two"], "one ", "two"),  # The one that ends first.
        (["wo", "two"], "one t", "wo"),  # A tie goes to the earlier in the list.
        (["two", "wo"], "one ", "two"),
        (["zero one"], "one two three", None),  # The prompt is not searched.
        ([f"{number} two" for number in range(5000)] + ["e two"], "on", "e two"),
    ],
)
def test_which_stop_string_wins(stops, text, matched, smollm2):
    prompt, ids = plain(smollm2, "zero "), plain(smollm2, "one two three")
    chunks, stop, _ = stream(smollm2, prompt, ids, stop=stops)
    assert ("".join(chunks), stop) == (text, matched)


def test_only_what_could_begin_a_stop_is_held_back(smollm2):
    ids = plain(smollm2, "three four five")
    assert stream(smollm2, [], ids, stop=["x" * 4096])[0] == ["three", " four", " five", ""]
    assert stream(smollm2, [], ids, stop=["ee!", "five six"])[0] == ["thr", "ee four", " ", "five"]
    shown, _, _ = stream(smollm2, [], ids, stop=["five six"], include_stop=True)
    assert shown == ["three", " four", " five", ""]
