import json
import shutil

import pytest

from tests.text import vocabularies
from tests.text.constrained import compiler_for
from tests.text.vocabularies import GPT2, SMOLLM2, T5, added_tokens, hub_folder, load


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {
        "smollm2": hub_folder(SMOLLM2),
        "gpt2": hub_folder(GPT2),
        "t5": hub_folder(T5),
        "sentencepiece": vocabularies.sentencepiece_folder(tmp_path_factory.mktemp("pieces")),
    }


@pytest.fixture(scope="session")
def loaded(folders):
    return {name: load(folder) for name, folder in folders.items()}


@pytest.fixture(scope="session")
def smollm2(loaded):
    return loaded["smollm2"]


@pytest.fixture(scope="session")
def sentencepiece(loaded):
    return loaded["sentencepiece"]


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    """SmolLM2's vocabulary, plus tags that are single tokens as they are for Qwen and Mistral."""
    folder = tmp_path_factory.mktemp("tagged")
    shutil.copy(hub_folder(SMOLLM2) / "tokenizer.json", folder)
    tokens = added_tokens("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokens |= added_tokens("[TOOL_CALLS]", special=True, first_id=70_000)
    config = {
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": tokens,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load(folder)


@pytest.fixture(scope="session")
def compiler(tagged):
    return compiler_for(tagged)
