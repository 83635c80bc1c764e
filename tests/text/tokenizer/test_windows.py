import random
import threading

import pytest
import tokenizers

from tests.text.vocabularies import GRANITE4, hub_folder, load, random_text
from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.tokenizer import tokenizer as tokenizer_module
from tokenmill.text.tokenizer import windows
from tokenmill.utils.cancellation import Cancelled, cancelled_by

RUNS = ["a", "1", "1,", " ", "\n", " \n", "=", "猫", "🦉", "e\u0301", "ab", "</s>", "<|im_end|>"]


@pytest.fixture(scope="module")
def vocabularies(loaded):
    return loaded | {"granite": load(hub_folder(GRANITE4))}


@pytest.fixture
def small_windows(monkeypatch):
    """A seam every 1,500 characters, so that a short text has many."""
    monkeypatch.setattr(tokenizer_module, "WINDOW_CHARACTERS", 2048)
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 2048)
    monkeypatch.setattr(windows, "_OVERLAP_CHARACTERS", 512)


def text_with_long_runs(rng):
    parts = [
        rng.choice(RUNS) * rng.choice([3, 40, 301, 2500])
        if rng.random() < 0.5
        else random_text(rng, 300)
        for _ in range(8)
    ]
    return "".join(parts)


@pytest.mark.parametrize("name", ["smollm2", "granite", "sentencepiece", "t5"])
def test_windows_give_the_ids_of_one_call(name, vocabularies, small_windows):
    tokenizer, rng = vocabularies[name], random.Random(9)
    whole = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    for _ in range(12):
        text, special = text_with_long_runs(rng), rng.random() < 0.5
        assert tokenizer.encode(text, special) == whole.encode(text, add_special_tokens=special).ids


def test_a_text_that_is_too_long_is_not_read_to_its_end(smollm2, small_windows):
    assert 100 < len(smollm2.encode("1," * 2**20, limit=100)) < 2048
    assert smollm2.encode("1," * 3000, limit=6000) == smollm2.encode("1,") * 3000


def test_what_cannot_be_divided_has_a_limit(smollm2):
    with pytest.raises(VLLMValidationError, match="over 131,072 characters"):
        smollm2.encode(" " * 2**22)


def test_tokenising_ends_when_its_caller_has_left(smollm2, small_windows):
    left = threading.Event()
    backend = tokenizers.Tokenizer.from_str(smollm2.to_json())
    with cancelled_by(left):
        runs = windows.encode_in_windows(backend, "1," * 2**20)
        assert next(runs)
        left.set()
        with pytest.raises(Cancelled):
            next(runs)
