"""Texts a second for all-MiniLM-L6-v2, beside ONNX Runtime, in alternating rounds.

python -m benchmarks.embedding

It needs the package onnxruntime. Both sides run in this process, and tokenising and pooling are
timed. ONNX Runtime gets the texts sorted by length, and the best of three batch sizes.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.workloads import passages
from tests.support.real_models import MINILM
from tokenmill import LLM
from tokenmill.runner import host

ONNX_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {None: "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
BATCH_SIZES = (1, 4, 32)


def onnx_embedder(file: str) -> Callable[[list[str], int], None]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host.usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_REPOSITORY, file), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str], size: int) -> None:
        texts = sorted(texts, key=len)
        for first in range(0, len(texts), size):
            batch = tokenizer.encode_batch(texts[first : first + size])
            ids = np.array([each.ids for each in batch])
            mask = np.array([each.attention_mask for each in batch])
            inputs = {
                "input_ids": ids,
                "attention_mask": mask,
                "token_type_ids": np.zeros_like(ids),
            }
            mask[:, None].astype(np.float32) @ session.run(None, inputs)[0]

    return embed


def seconds(work: Callable[[], object]) -> float:
    time.sleep(0.3)  # The other side's threads spin for a while.
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, texts = parser.parse_args().rounds, passages(512)
    for quantization, file in ONNX_FILES.items():
        llm, peer = LLM(MINILM, quantization=quantization), onnx_embedder(file)
        ours = partial(llm.embed, texts, truncate_prompt_tokens=-1, use_tqdm=False)
        ours()
        size = min(BATCH_SIZES, key=lambda size: seconds(partial(peer, texts, size)))
        pairs = [(seconds(ours), seconds(partial(peer, texts, size))) for _ in range(rounds)]
        rates = " / ".join(f"{len(texts) / median(side):.0f}" for side in zip(*pairs, strict=True))
        ratio = median(theirs / own for own, theirs in pairs)
        print(f"{quantization or 'default'} against {file}: {ratio:.2f} ({rates} texts a second)")


if __name__ == "__main__":
    main()
