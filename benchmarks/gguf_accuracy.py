"""How far tokenmill and llama.cpp are from transformers in float32, all on the same GGUF file.

python -m benchmarks.gguf_accuracy --llama-python PYTHON

The error is the mean absolute difference in the logprob of each token of English prose. It fails
if tokenmill's is the larger. The other two sides' logits are kept beside each file.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchmarks.quality import NUM_TOKENS, TEXTS, llama_logits, our_logits
from tests.support.real_models import SMOLLM2_360M
from tokenmill.checkpoint.source import ModelSource

TEXT = TEXTS["Prose"]
FILES = [f"{SMOLLM2_360M}:Q4_0", "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"]


def reference_logits(model: str, path: Path, tokens: list[int]) -> np.ndarray:
    """transformers reads and dequantises the file itself."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(config)
    weights = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=shell)["tensors"]
    network = type(shell).from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32
    )
    with torch.inference_mode():
        return network(torch.tensor([tokens])).logits[0].numpy()


def kept(path: Path, side: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    saved = path.with_suffix(f".{side}.npy")
    if not saved.exists() or saved.stat().st_mtime < max(p.stat().st_mtime for p in (path, TEXT)):
        np.save(saved, compute())
    return np.load(saved)


def compare(name: str, llama_python: str) -> bool:
    model, form = name.split(":")
    command = [llama_python, "-m", "benchmarks.peers.gguf_files", model, form]
    path = Path(subprocess.check_output(command, text=True).strip())
    tokens = ModelSource(path).tokenizer_loader()().encode(TEXT.read_text())[:NUM_TOKENS]
    reference = kept(path, "transformers", lambda: reference_logits(model, path, tokens))
    expected = log_softmax(reference, axis=1)
    sides = {
        "llama.cpp": kept(
            path, "llama", lambda: llama_logits(llama_python, model, form, tokens)[0]
        ),
        "tokenmill": our_logits(str(path), "16-bit", [tokens])[0][0],
    }
    errors = {}
    for engine, logits in sides.items():
        logprobs = log_softmax(logits, axis=1)
        difference = expected - logprobs
        errors[engine] = np.abs(difference[np.arange(len(tokens) - 1), tokens[1:]]).mean()
        divergence = (np.exp(expected) * difference).sum(axis=1).mean()
        agreement = (expected.argmax(axis=1) == logprobs.argmax(axis=1)).mean()
        print(f"| {name} | {engine} | {errors[engine]:.4f} | {divergence:.5f} | {agreement:.1%} |")
    return bool(errors["tokenmill"] <= errors["llama.cpp"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, metavar="MODEL:FORM")
    parser.add_argument("--llama-python", default=sys.executable)
    args = parser.parse_args()
    print("| File | Engine | Mean logprob error | Mean KL divergence | Same top token |")
    print("|---|---|---|---|---|")
    if worse := [name for name in args.files if not compare(name, args.llama_python)]:
        raise SystemExit(f"tokenmill's error is larger than llama.cpp's on {', '.join(worse)}")


if __name__ == "__main__":
    main()
