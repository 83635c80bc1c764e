"""Tokenizer folders for the tests: real ones by name, and a SentencePiece-style one made here."""

import functools
import json
from datetime import datetime
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download, model_info
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokenmill.text.tokenizer.tokenizer import Tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
GRANITE3 = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE4 = "ibm-granite/granite-4.0-350m"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
NOW = datetime(2031, 2, 3, 4, 5)

_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_CORPUS = "The sky is blue, and the sea is green. one two three four five six def f(): return 12"
_FRAGMENTS = [
    *_CORPUS.split(),
    *[" ", " ", "  ", "\n", "\n\n", "\t", "é", "ß", "猫", "🦉", "鬱", "\ufffd", "\u2028", "\0"],
    *["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "7", "'s", " ."],
]


@functools.cache
def hub_folder(name):
    files = [file.rfilename for file in model_info(name).siblings if file.rfilename in _FILES]
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


def load(folder, chat_template=None):
    return Tokenizer.load(folder, chat_template, clock=lambda: NOW)


def template(name):
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text()


def random_text(rng, max_fragments=14):
    return "".join(rng.choices(_FRAGMENTS, k=rng.randint(0, max_fragments)))


@functools.cache
def _sentencepiece_definition():
    """Built as Llama 2's is: a space put first, U+2581 for spaces, and tokens for raw bytes."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([_CORPUS], trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    names = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {name: index for index, name in enumerate(names)}
    merges = [tuple(pair) for pair in learnt["merges"]]

    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(special)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def sentencepiece_folder(folder, definition=None, **config):
    """`definition` overrides entries of tokenizer.json, and `config` of tokenizer_config.json."""
    folder.mkdir(exist_ok=True)
    entries = json.loads(_sentencepiece_definition()) | (definition or {})
    (folder / "tokenizer.json").write_text(json.dumps(entries))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


def added_tokens(*names, special=False, first_id=60_000):
    """Entries for `added_tokens_decoder`. They get the next free ids, in this order."""
    return {
        str(first_id + index): {"content": name, "special": special, "normalized": False}
        for index, name in enumerate(names)
    }
