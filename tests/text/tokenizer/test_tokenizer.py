import json
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from tests.text.vocabularies import (
    GRANITE4,
    added_tokens,
    hub_folder,
    load,
    random_text,
    sentencepiece_folder,
)
from tokenmill.exceptions import ModelLoadError, VLLMValidationError
from tokenmill.text.tokenizer.tokenizer import Tokenizer


def assert_same_as_transformers(tokenizer, folder):
    reference = AutoTokenizer.from_pretrained(folder)
    rng = random.Random(1)
    for text in [random_text(rng) for _ in range(200)]:
        for special in (True, False):
            ids = reference.encode(text, add_special_tokens=special)
            assert tokenizer.encode(text, add_special_tokens=special) == ids, text
            assert tokenizer.decode(ids, skip_special_tokens=special) == reference.decode(
                ids, skip_special_tokens=special
            )
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        assert getattr(tokenizer, name) == getattr(reference, name)
        assert getattr(tokenizer, f"{name}_id") == getattr(reference, f"{name}_id")
    assert sorted(tokenizer.all_special_ids) == sorted(reference.all_special_ids)
    assert (len(tokenizer), tokenizer.vocab_size) == (len(reference), reference.vocab_size)
    assert tokenizer.get_vocab() == reference.get_vocab()
    assert tokenizer.get_added_vocab() == reference.get_added_vocab()
    assert tokenizer.tokenize("The sky") == reference.tokenize("The sky")
    assert tokenizer(["a b", "c"]) == dict(reference(["a b", "c"]))
    assert tokenizer("a b").input_ids == reference("a b").input_ids


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "sentencepiece"])
def test_ids_and_text_equal_transformers(name, folders, loaded):
    assert_same_as_transformers(loaded[name], folders[name])


AS_OBJECT = {"__type": "AddedToken", "content": "</s>", "normalized": False, "special": True}
CONFIGS = {
    "llama class": {"tokenizer_class": "LlamaTokenizer"},
    "legacy llama class": {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
    "no prefix space": {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
    "add_bos_token off": {"add_bos_token": False},
    "add_bos_token on": {"add_bos_token": True, "add_eos_token": True},
    "token as object": {"pad_token": AS_OBJECT, "unk_token": None},
    "new named token": {"pad_token": "<|im_end|>"},
    "additional tokens": {"additional_special_tokens": ["<|im_end|>", "<|endoftext|>"]},
    "extra tokens by role": {"extra_special_tokens": {"turn_token": "<|im_end|>"}},
    "tokens only in the config": {"added_tokens_decoder": added_tokens("<|im_end|>", "猫")},
    "split special tokens": {"split_special_tokens": True},
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_the_config_is_read_as_transformers_reads_it(config, tmp_path):
    sentencepiece_folder(tmp_path, **config)
    assert_same_as_transformers(load(tmp_path), tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
def test_the_model_type_can_overrule_the_class(model_type, tmp_path):
    sentencepiece_folder(tmp_path, tokenizer_class="LlamaTokenizer", unk_token="<unk>")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same_as_transformers(load(tmp_path), tmp_path)


def test_the_older_special_tokens_map_is_read(tmp_path):
    sentencepiece_folder(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<unk>"}}')
    assert load(tmp_path).eos_token_id == 0
    assert_same_as_transformers(load(tmp_path), tmp_path)


def test_stored_truncation_and_padding_are_off(tmp_path, sentencepiece):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    sentencepiece_folder(tmp_path, {"truncation": truncation, "padding": padding})
    text = "one two three four five six"
    assert load(tmp_path).encode(text) == sentencepiece.encode(text)


@pytest.mark.parametrize("name", ["smollm2", "sentencepiece"])
def test_token_bytes_join_into_the_text(name, loaded):
    tokenizer = loaded[name]
    ids = tokenizer.encode("a🦉鬱", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).lstrip() == "a🦉鬱".encode()
    assert tokenizer.token_text(ids[-1]) == "\ufffd"
    assert tokenizer.token_text(tokenizer.encode("The sky")[-1]) == " sky"


def test_ids_come_in_any_form(smollm2):
    ids = smollm2.encode("Hello there")
    assert smollm2.decode(np.array(ids)) == smollm2.decode(iter(ids)) == "Hello there"
    assert smollm2.batch_decode([ids, ids[:1]]) == ["Hello there", smollm2.decode(ids[0])]
    assert smollm2.convert_tokens_to_ids(smollm2.convert_ids_to_tokens(ids)) == ids
    assert smollm2.decode([len(smollm2)]) == ""


@pytest.mark.parametrize("token_id", [-1, 2**63])
def test_an_impossible_id_is_refused(token_id, smollm2):
    with pytest.raises(VLLMValidationError, match="not a token id"):
        smollm2.decode([token_id])


@pytest.mark.parametrize(("text", "cause"), [("cut \ud83c here", r"U\+D83C"), (None, "NoneType")])
def test_what_is_not_text_is_refused(text, cause, smollm2):
    with pytest.raises(VLLMValidationError, match=cause):
        smollm2.encode(text)


def test_other_threads_run_while_a_long_text_is_encoded(smollm2):
    done = []
    worker = threading.Thread(target=lambda: done.append(smollm2.encode("Some words. " * 40_000)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # Now this thread resumes only when the worker gives up the GIL.
    try:
        worker.start()
        ran_meanwhile = not done
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert ran_meanwhile


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_encoding_starts_no_threads_and_forking_prints_nothing(folders):
    script = f"""
import os
from tokenmill.text.tokenizer.tokenizer import Tokenizer
before = os.listdir("/proc/self/task")
Tokenizer.load({str(folders["sentencepiece"])!r})(["one", "two"])
assert os.listdir("/proc/self/task") == before
if os.fork():
    os.wait()
"""
    env = {key: value for key, value in os.environ.items() if key != "TOKENIZERS_PARALLELISM"}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_read_alike_however_they_were_saved(encoding, tmp_path, sentencepiece):
    for path in sentencepiece_folder(tmp_path).iterdir():
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n"
        )
    assert load(tmp_path).encode("The sky</s>") == sentencepiece.encode("The sky</s>")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b'{"version": "1.0", "mod', "tokenizer.json .* malformed"),
        ("tokenizer.json", b"{\xff\xfe}", "tokenizer.json.*not UTF-8"),
        ("tokenizer_config.json", b"{,}", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", b'{"eos_token": {"id": 2}}', "malformed"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "malformed"),
        ("tokenizer_config.json", b'{"chat_template": 7}', "chat_template .* must be text"),
    ],
)
def test_a_missing_or_malformed_file_is_named(name, content, cause, tmp_path):
    path = sentencepiece_folder(tmp_path) / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelLoadError, match=cause):
        load(tmp_path)


def test_an_unknown_decoder_is_refused_by_name(tmp_path):
    decoder = {"type": "BPEDecoder", "suffix": "</w>"}
    with pytest.raises(ModelLoadError, match="BPEDecoder decoder is not supported"):
        load(sentencepiece_folder(tmp_path, {"decoder": decoder}))


def test_a_tokenizer_can_be_built_without_files(sentencepiece):
    backend = tokenizers.Tokenizer.from_str(sentencepiece.to_json())
    built = Tokenizer(
        backend, {"eos_token": "</s>"}, {"default": "{{ eos_token * messages | length }}"}
    )
    assert built.encode("The sky</s>") == sentencepiece.encode("The sky</s>")
    assert built.apply_chat_template([{}], tokenize=False) == "</s>"
    assert built.eos_token_id == sentencepiece.eos_token_id


def test_a_split_rule_is_kept_under_the_gpt2_class():
    """Granite 4 names GPT2Tokenizer, and has the rule of Llama 3."""
    folder, text = hub_folder(GRANITE4), "def f(x):\n\n    return x.y + 12345  # It'S done.\n"
    as_saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert load(folder).encode(text) == as_saved.encode(text).ids
