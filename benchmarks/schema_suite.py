"""Tries every instance of the JSON Schema Test Suite through `LLM.generate`.

python benchmarks/schema_suite.py FOLDER [--list]

FOLDER holds the suite's files for draft 2020-12. A one-layer model has each instance as an added
token, and is biased to write that token and then to end. An instance succeeds if it gets to.

A valid instance that fails is tried twice more, to find why: with 1.0 spelt 1, and with
`additionalProperties: true` wherever properties are listed. The exit status is 1 if an invalid
instance succeeds, if over 1% are forbidden for any other cause, or if under 90% are judged rightly.
"""

import argparse
import json
import struct
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models

from tokenmill import LLM, SamplingParams
from tokenmill.sampling_params import StructuredOutputsParams

WIDTH = 64
EOS = "<|end|>"
RIGHT, WRONG, REFUSED = "judged rightly", "invalid, but succeeded", "schema refused"
FORBIDDEN, SPELLING = "valid, but forbidden", "valid, and allowed if 1.0 is spelt 1"
CLOSED = "valid, but has a key that a closed object does not list"


def write_model(folder: Path, texts: set[str]) -> dict[str, int]:
    """All its weights are zero, so only a request's bias chooses. Returns its vocabulary."""
    alphabet = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(alphabet, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([EOS])
    tokenizer.add_tokens(sorted(texts))
    tokenizer.save(str(folder / "tokenizer.json"))
    vocabulary = tokenizer.get_vocab()
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS}))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 64,
        "tie_word_embeddings": True,
        "eos_token_id": vocabulary[EOS],
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": [len(vocabulary), WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.0.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": [WIDTH, WIDTH] for name in ("gate", "up", "down")}
    index, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 4 * int(np.prod(shape))]
        index[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    (folder / "model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + bytes(size)
    )
    return vocabulary


def spelt(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def respelt(value: object) -> str:
    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return spelt(json.loads(spelt(value), parse_float=number))


def opened(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(opened, schema))
    if not isinstance(schema, dict):
        return schema
    says = {"additionalProperties": True} if schema.get("properties") else {}
    return says | {key: opened(value) for key, value in schema.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="name all that are not judged rightly")
    args = parser.parse_args()
    cases = [
        (f"{path.stem}: {group['description']}: {test['description']}", group["schema"], test)
        for path in sorted(args.folder.glob("*.json"))
        for group in json.loads(path.read_text())
        for test in group["tests"]
    ]
    if not cases:
        parser.error(f"{args.folder} has none of the suite's files")
    texts = {spell(test["data"]) for _, _, test in cases for spell in (spelt, respelt)}
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = write_model(Path(folder), texts)
        llm = LLM(folder, threads=1)

    def succeeds(schema: object, text: str) -> bool | None:
        """None if the schema is refused."""
        params = SamplingParams(
            temperature=0,
            max_tokens=2,
            logit_bias={vocabulary[text]: 11, vocabulary[EOS]: 10},
            frequency_penalty=2,  # So the instance is written once.
            structured_outputs=StructuredOutputsParams(json=json.dumps(schema)),
        )
        try:
            (output,) = llm.generate("a", params, use_tqdm=False)
        except ValueError:
            return None
        (choice,) = output.outputs
        return choice.finish_reason == "stop" and choice.token_ids[0] == vocabulary[text]

    def judge(schema: object, value: object, is_valid: bool) -> str:
        verdict = succeeds(schema, spelt(value))
        if verdict is None:
            return REFUSED
        if not is_valid:
            return WRONG if verdict or succeeds(schema, respelt(value)) else RIGHT
        if verdict:
            return RIGHT
        if succeeds(schema, respelt(value)):
            return SPELLING
        return CLOSED if succeeds(opened(schema), spelt(value)) else FORBIDDEN

    counts = Counter(dict.fromkeys((RIGHT, WRONG, FORBIDDEN, SPELLING, CLOSED, REFUSED), 0))
    for name, schema, test in cases:
        counts[outcome := judge(schema, test["data"], test["valid"])] += 1
        if args.list and outcome != RIGHT:
            print(f"{outcome}: {name}")
    print(f"{len(cases)} instances")
    for outcome, count in counts.items():
        print(f"{count:5} {count / len(cases):6.1%}  {outcome}")
    every = counts[FORBIDDEN] + counts[SPELLING] + counts[CLOSED]
    print(f"{every:5} {every / len(cases):6.1%}  valid, but forbidden for any cause")
    is_good = counts[FORBIDDEN] <= 0.01 * len(cases) and counts[RIGHT] >= 0.9 * len(cases)
    raise SystemExit(0 if is_good and not counts[WRONG] else 1)


if __name__ == "__main__":
    main()
