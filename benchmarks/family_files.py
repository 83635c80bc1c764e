"""Makes the BF16 GGUF from which benchmarks.compare quantises a model other than SmolLM2.

python -m benchmarks.family_files granite-moe qwen3.5
python -m benchmarks.compare --model granite-moe --formats Q8_0 Q4_K_M

granite-moe has real weights. qwen3.5 has random ones at the 0.8B model's shape, and 7b-widths is
four layers of Mistral 7B's shape.

heads-64, heads-128 and heads-256 stand for one random layer, for long contexts. Each is two files,
of two layers and of one, and benchmarks.compare takes the difference of their times. A shallow
model alone would flatter tokenmill, which computes its last layer for only a prompt's last row.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import gguf

from benchmarks.peers.gguf_files import add_tokenizer, path_for
from benchmarks.widths import LAYERS, QWEN35_SMALL, WIDTHS_7B
from tests.models.conftest import save_random_model
from tests.models.gguf.converter import convert
from tests.text.vocabularies import GRANITE3, SMOLLM2, hub_folder
from tokenmill.checkpoint.source import ModelSource


def tokenizer_metadata(model: str, pre: str, vocab_size: int = 0) -> dict:
    writer = gguf.GGUFWriter(None, "")
    add_tokenizer(writer, hub_folder(model), pre)
    found = {key: each.value for key, each in writer.kv_data[0].items() if "tokenizer" in key}
    spare = range(len(found["tokenizer.ggml.tokens"]), vocab_size)
    found["tokenizer.ggml.tokens"] += [f"spare{index}" for index in spare]
    found["tokenizer.ggml.token_type"] += [gguf.TokenType.NORMAL] * len(spare)
    return found


def granite_moe(out: Path) -> None:
    source = ModelSource(GRANITE3)
    source.weights()
    convert(source.folder(), out, tokenizer=tokenizer_metadata(GRANITE3, "refact"))


def random_model(settings: dict, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(Path(folder), settings, "bfloat16", length=2, shard_size="2GB")
        tokenizer = tokenizer_metadata(SMOLLM2, "smollm", settings["vocab_size"])
        convert(Path(folder), out, tokenizer=tokenizer)


MAKERS = {
    "granite-moe": granite_moe,
    "qwen3.5": partial(random_model, QWEN35_SMALL),
    "7b-widths": partial(random_model, WIDTHS_7B),
} | {name: partial(random_model, settings) for name, settings in LAYERS.items()}


def shallow_name(name: str) -> str:
    return f"{name}-shallow"


def make_missing(name: str) -> None:
    makers = {name: MAKERS[name]}
    if name in LAYERS:
        makers[shallow_name(name)] = partial(random_model, LAYERS[name] | {"num_hidden_layers": 1})
    for each, make in makers.items():
        if not (path := path_for(each, "BF16")).exists():
            make(unfinished := path.with_suffix(".partial"))
            unfinished.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MAKERS)
    for name in parser.parse_args().names:
        make_missing(name)


if __name__ == "__main__":
    main()
