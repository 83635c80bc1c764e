"""Tokenizers from GGUF metadata, against the tokenizer.json that the metadata was made from."""

import base64
import functools
import json
import random

import pytest
import tokenizers

from tests.support.fuzz import examples
from tests.support.gguf_model import CHAT_TEMPLATE, byte_vocabulary
from tests.support.refusal import refused
from tests.text.vocabularies import GPT2, GRANITE3, GRANITE4, SMOLLM2, T5, hub_folder, random_text
from tokenmill.exceptions import ModelLoadError
from tokenmill.text.tokenizer.from_gguf import tokenizer_from_gguf
from tokenmill.text.tokenizer.gguf_splits import SPLIT_RULES
from tokenmill.text.tokenizer.gguf_vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
)

BERT = "google-bert/bert-base-uncased"
TEXTS = [
    "Steps:\n\n1. Mix",
    "I'LL say: it's 1234567.89, isn't it?\r\n\r\n  Next\tline   ",
    "def fooBar(x):\n    return x['key']  # TODO://\n",
    "Crème brûlée, ВЕЛИКИЙ, 東京タワー, नमस्ते, ½ ² 👩‍👩‍👧",
]


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def build(metadata):
    return tokenizer_from_gguf(metadata, "model.gguf")


def with_tokens(types, **values):
    """The small vocabulary, with more tokens at its end. `types` has the type of each."""
    metadata = byte_vocabulary() | keys(**values)
    metadata["tokenizer.ggml.tokens"] += types
    metadata["tokenizer.ggml.token_type"] += types.values()
    return metadata


@functools.cache
def original(name):
    """The tokenizer, its model as JSON, and its tokens as llama.cpp's converter lists them."""
    text = (hub_folder(name) / "tokenizer.json").read_text()
    reference, definition = tokenizers.Tokenizer.from_str(text), json.loads(text)
    types = {
        token["id"]: CONTROL if token["special"] else USER_DEFINED
        for token in definition["added_tokens"]
    }
    ids = range(reference.get_vocab_size())
    tokens = [reference.id_to_token(id_) for id_ in ids]
    return reference, definition, tokens, [types.get(id_, NORMAL) for id_ in ids]


def varied_texts():
    draw = random.Random(0)
    return TEXTS + [random_text(draw) for _ in range(200)]


@pytest.mark.parametrize(
    ("name", "architecture", "pre"),
    [
        (SMOLLM2, "llama", "smollm"),
        (GPT2, "gpt2", "gpt-2"),
        (GRANITE3, "granitemoe", "refact"),
        (GRANITE4, "granite", "dbrx"),
    ],
)
def test_byte_level_bpe(name, architecture, pre):
    reference, definition, tokens, types = original(name)
    merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"]["merges"]]
    metadata = keys(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges)
    ours = build(metadata | {"general.architecture": architecture})
    for text in varied_texts():
        ids = reference.encode(text).ids
        assert ours.encode(text) == ids, text
        for skip in (False, True):
            assert ours.decode(ids, skip) == reference.decode(ids, skip), text


def test_wordpiece():
    reference, _, tokens, types = original(BERT)
    marked = [
        token if kind == CONTROL else token[2:] if token.startswith("##") else "▁" + token
        for token, kind in zip(tokens, types, strict=True)
    ]
    ours = build(keys(model="bert", tokens=marked, token_type=types))
    for text in varied_texts():
        assert ours.encode(text) == reference.encode(text).ids, text
    assert ours.decode(ours.encode("Tokenmills grind"), True) == "tokenmills grind"


def test_unigram():
    reference, definition, tokens, types = original(T5)
    ours = build(
        keys(
            model="t5",
            tokens=tokens,
            token_type=types,
            scores=[score for _, score in definition["model"]["vocab"]],
            precompiled_charsmap=list(
                base64.b64decode(definition["normalizer"]["precompiled_charsmap"])
            ),
            add_space_prefix=True,
            remove_extra_whitespaces=True,
        )
    )
    for text in varied_texts():
        assert ours.encode(text) == reference.encode(text).ids, text


def sentencepiece(**values):
    """Random pieces of a small alphabet, so that most can be made in several ways."""
    draw = random.Random(1)
    pieces = {"".join(draw.choices("abc▁", k=draw.randint(2, 5))) for _ in range(300)}
    # With no two equal letters in a row, two ways to make one piece rarely overlap.
    pieces = [*"abc▁", *sorted(p for p in pieces if all(map(str.__ne__, p, p[1:])))]
    special = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|user|>": USER_DEFINED}
    types = special | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    types |= dict.fromkeys(pieces, NORMAL)
    scores = [-draw.random() for _ in types]
    return keys(
        model="llama", tokens=list(types), token_type=list(types.values()), scores=scores, **values
    )


def sentencepiece_pieces(text, scores):
    """The algorithm itself: join the best pair of neighbours until no pair makes a piece."""
    parts = list("▁" + text.replace(" ", "▁"))
    while joins := [i for i in range(len(parts) - 1) if parts[i] + parts[i + 1] in scores]:
        best = max(joins, key=lambda i: scores[parts[i] + parts[i + 1]])
        parts[best : best + 2] = [parts[best] + parts[best + 1]]
    return [
        piece
        for part in parts
        for piece in ([part] if part in scores else [f"<0x{byte:02X}>" for byte in part.encode()])
    ]


def test_gemma4_follows_its_merges_with_no_prefix_and_always_a_bos():
    types = {"<unk>": UNKNOWN, "<bos>": CONTROL, "<turn|>": CONTROL, "<|channel>": USER_DEFINED}
    types |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    types |= dict.fromkeys(["a", "b", "▁", "\n", "▁a", "ab", "\n\n"], NORMAL)
    metadata = keys(model="gemma4", tokens=list(types), token_type=list(types.values()))
    metadata |= keys(merges=["a b", "▁ a", "\n \n"], bos_token_id=1, add_bos_token=False)
    ours, text = build(metadata), "ab ab a\n\n<|channel>é"
    pieces = ["<bos>", "ab", "▁", "ab", "▁a", "\n\n", "<|channel>", "<0xC3>", "<0xA9>"]
    assert [list(types)[id_] for id_ in ours.encode(text)] == pieces
    assert ours.decode(ours.encode(" " + text), True) == " " + text
    assert Vocabulary.of(metadata).end_token_ids() == [2]


def test_sentencepiece_merges_are_derived_from_the_scores():
    metadata, draw = sentencepiece(), random.Random(2)
    vocabulary, ours = Vocabulary.of(metadata), build(metadata)
    scores = dict(zip(vocabulary.tokens, vocabulary.scores, strict=True))
    for _ in range(300):
        text = "".join(draw.choices("abc é\n", [9, 9, 9, 9, 1, 1], k=draw.randint(1, 20)))
        assert ours.tokenize(text) == sentencepiece_pieces(text, scores), text
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({}, "<s> ▁ <0x21> <|user|> ▁ <0x0A>"),
        (keys(add_space_prefix=False), "<s> <0x21> <|user|> <0x0A>"),
        (keys(add_bos_token=False, add_eos_token=True), "▁ <0x21> <|user|> ▁ <0x0A> </s>"),
        (keys(**{"metaspace.prepend_scheme": "first"}), "<s> ▁ <0x21> <|user|> <0x0A>"),
        (keys(**{"metaspace.prepend_scheme": "never"}), "<s> <0x21> <|user|> <0x0A>"),
        ({"general.architecture": "phi3"}, "<s> ▁ <0x21> <|user|>"),
    ],
)
def test_what_sentencepiece_adds_to_a_text(changes, tokens):
    tokenizer = build(sentencepiece() | changes)
    assert tokenizer.tokenize("!<|user|>\n", add_special_tokens=True) == tokens.split()


@pytest.mark.parametrize(
    ("values", "has_bos"),
    [
        ({}, False),
        ({"add_bos_token": True}, True),
        ({"pre": "llama-bpe"}, True),
        ({"pre": "llama-bpe", "add_bos_token": False}, False),
    ],
)
def test_the_file_and_then_the_kind_decide_on_bos(values, has_bos):
    assert build(with_tokens({}, **values)).encode("") == [1] * has_bos


@pytest.mark.parametrize("pre", SPLIT_RULES)
def test_every_split_rule_loses_no_text(pre):
    tokenizer = build(with_tokens({}, pre=pre))
    for text in TEXTS:
        assert tokenizer.decode(tokenizer.encode(text, False)) == text


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("gpt-2", "I'LL 1234", ["I", "'", "LL", " 1234"]),
        ("llama-bpe", "I'LL 1234 (ok)\n", ["I", "'LL", " ", "123", "4", " (", "ok", ")\n"]),
        ("qwen2", "12 e\u0301", ["1", "2", " é"]),
        ("tekken", "camelCase's 12", ["camel", "Case", "'s", " ", "1", "2"]),
        ("gpt-4o", "camelCase's 1234", ["camel", "Case's", " ", "123", "4"]),
    ],
)
def test_rules_split_as_their_models_do(pre, text, words):
    backend = tokenizers.Tokenizer.from_str(build(with_tokens({}, pre=pre)).to_json())
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    pieces = backend.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in pieces] == words


@pytest.mark.parametrize(("pre", "count"), [("llama-bpe", 1), ("smaug-bpe", 1), ("dbrx", 3)])
def test_some_rules_take_a_word_that_no_merge_makes(pre, count):
    assert len(build(with_tokens({"xyz": NORMAL}, pre=pre)).tokenize("xyz")) == count


def test_control_tokens_are_special_and_user_defined_ones_are_text():
    tokenizer = build(with_tokens({"<think>": USER_DEFINED, "<end_of_turn>": NORMAL}))
    ids = tokenizer.encode("<|im_start|><think><end_of_turn>")
    assert ids == [1, 288, 289]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<|im_start|>", "<|im_end|>")


def test_padding_at_the_end_is_not_part_of_the_vocabulary():
    types = {"[PAD288]": UNUSED, "<x>": CONTROL, "[PAD290]": UNUSED, "[PAD291]": UNUSED}
    assert len(build(with_tokens(types))) == 290


@pytest.mark.parametrize(
    ("types", "values", "ends"),
    [
        ({}, {}, [2, 0]),
        ({"<|eot_id|>": NORMAL, "<|eom_id|>": CONTROL}, {}, [2, 0, 288, 289]),
        ({"</s>": NORMAL, "<eos>": CONTROL}, {}, [2, 0, 289]),
        ({"<x>": CONTROL}, {"eot_token_id": 288, "eom_token_id": 2**32 - 1}, [2, 288, 0]),
        ({"<|end|>": CONTROL}, {}, [2, 0, 288]),
        (dict.fromkeys(["<|end|>", "<|call|>", "<|return|>"], CONTROL), {}, [2, 0, 289, 290]),
    ],
)
def test_end_tokens(types, values, ends):
    assert Vocabulary.of(with_tokens(types, **values)).end_token_ids() == ends


def test_named_chat_templates():
    named = {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "{{ 1 }}",
    }
    tokenizer = build(byte_vocabulary() | named)
    assert tokenizer.chat_templates == {"default": CHAT_TEMPLATE, "tool_use": "{{ 1 }}"}


def test_the_digest_follows_the_vocabulary():
    variants = [with_tokens({}), with_tokens({}, pre="qwen2"), with_tokens({"zz": NORMAL})]
    assert len({build(metadata).digest for metadata in variants * 2}) == 3


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"pre": "brand-new"}, "pre-tokenizer, 'brand-new'"),
        ({"pre": ""}, "does not name its pre-tokenizer"),
        ({"pre": "default"}, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, "'rwkv'"),
        ({"model": "llama"}, "no scores"),
        ({"tokens": [], "token_type": []}, "no tokens"),
        ({"tokens": ["a", "b", "a"], "token_type": []}, "'a' appears twice"),
        ({"tokens": [1, 2]}, "$.tokens[0]"),
        ({"token_type": [1]}, "288 tokens but 1 token types"),
        ({"merges": []}, "no merges"),
        ({"merges": ["x y"]}, "xy"),
        ({"add_bos_token": True, "bos_token_id": 999}, "no BOS token"),
        ({"model": "llama", "tokens": ["a" * 513], "token_type": [], "scores": [0]}, "over 512"),
    ],
)
def test_what_is_unknown_or_unsound_is_refused(values, cause):
    with refused("model.gguf", cause, "--tokenizer"):
        build(byte_vocabulary() | keys(**values))


@pytest.mark.fuzz
def test_any_metadata_gives_a_working_tokenizer_or_a_clear_error():
    odd = [0, 1, -1, 2**32 - 1, 0.5, True, False, "", "a\n", "t5", "bert", "llama", [], [0], ["a"]]
    names = [*Vocabulary.__struct_encode_fields__]
    built = 0
    for seed in range(examples(300)):
        draw = random.Random(seed)
        metadata = draw.choice([byte_vocabulary, sentencepiece])()
        for _ in range(draw.randint(1, 3)):
            key = f"tokenizer.ggml.{draw.choice(names)}"
            if isinstance(items := metadata.get(key), list) and items and draw.random() < 0.8:
                items[draw.randrange(len(items))] = draw.choice([*odd[:11], *items[:3]])
            else:
                metadata[key] = draw.choice(odd)
        try:
            tokenizer = build(metadata)
        except ModelLoadError as error:
            assert str(error).isprintable(), seed
            continue
        built += 1
        ids = tokenizer.encode(random_text(draw))
        assert all(id_ < len(metadata["tokenizer.ggml.tokens"]) for id_ in ids), seed
        tokenizer.decode(ids)
    assert 0 < built < examples(300)


@pytest.mark.parametrize(
    ("step", "text"), [("nfc", "\xc9\xb2"), ("nfkc", "\xc92"), ("lowercase", "e\u0301\xb2")]
)
def test_the_normalizers_that_a_file_names_are_applied(step, text):
    tokenizer = build(with_tokens({}, **{f"normalizer.{step}": True}))
    assert tokenizer.decode(tokenizer.encode("E\u0301\xb2", False)) == text


def test_a_key_that_may_change_the_ids_is_refused():
    assert build(with_tokens({}, dna_auto_tags=False, mask_token_id=3, add_sep_token=True))
    for key in ("dna_auto_tags", "normalizer.strip_accents"):
        with refused(key, "--tokenizer"):
            build(with_tokens({}, **{key: True}))


def test_end_tokens_that_a_file_names_by_id():
    metadata = with_tokens({}, fim_sep_token_id=70, fim_pre_token_id=71, eos_token_ids=[2, 72])
    assert Vocabulary.of(metadata).end_token_ids() == [2, 0, 70, 72]
