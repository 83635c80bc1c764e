"""How far tokenmill and llama.cpp are from transformers in float32, all on the same GGUF file.

python -m benchmarks.gguf_accuracy --llama-python PYTHON

The error is the mean absolute difference in the logprob of each token of prose, code and a licence.
It fails if tokenmill's is the larger. The other two sides' logits are kept beside each file.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from scipy.stats import sem

from benchmarks.quality import NUM_TOKENS, TEXTS, llama_logits, losses, our_logits
from benchmarks.same_file import SMOLLM2_1_7B
from tests.support.real_models import SMOLLM2_360M
from tokenmill.checkpoint.source import ModelSource

FILES = [f"{SMOLLM2_360M}:{form}" for form in ("Q4_0", "Q8_0")]
FILES += [f"{SMOLLM2_1_7B}:{form}" for form in ("Q4_K_M", "Q8_0")]


def reference_logits(model: str, path: Path, texts: list[list[int]]) -> np.ndarray:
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
        return network(torch.tensor(texts)).logits.numpy()


def kept(path: Path, side: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    saved = path.with_suffix(f".{side}.npy")
    newest = max(each.stat().st_mtime for each in (path, Path(__file__), *TEXTS.values()))
    if not saved.exists() or saved.stat().st_mtime < newest:
        np.save(saved, compute())
    return np.load(saved)


def compare(name: str, llama_python: str) -> bool:
    model, form = name.split(":")
    command = [llama_python, "-m", "benchmarks.peers.gguf_files", model, form]
    path = Path(subprocess.check_output(command, text=True).strip())
    tokenizer = ModelSource(path).tokenizer_loader()()
    texts = [tokenizer.encode(each.read_text())[:NUM_TOKENS] for each in TEXTS.values()]
    reference = kept(path, "transformers", lambda: reference_logits(model, path, texts))
    expected = log_softmax(reference, axis=-1)

    def theirs() -> np.ndarray:
        return np.stack([llama_logits(llama_python, model, form, each)[0] for each in texts])

    sides = {
        "llama.cpp": kept(path, "llama", theirs),
        "tokenmill": np.stack(our_logits(str(path), "16-bit", texts)[0]),
    }
    following, errors = np.array(texts)[:, 1:, None], {}
    for engine, logits in sides.items():
        difference = expected - log_softmax(logits, axis=-1)
        each = np.abs(np.take_along_axis(difference[:, :-1], following, axis=-1)).ravel()
        errors[engine] = each.mean()
        divergence, agreement = losses(logits, reference)
        error = f"{each.mean():.4f} ± {sem(each):.4f}"
        print(f"| {name} | {engine} | {error} | {divergence:.5f} | {agreement:.1%} |")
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
