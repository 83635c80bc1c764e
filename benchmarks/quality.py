"""What each weight format loses against 16-bit, for tokenmill and for llama.cpp, on prose and code.

python -m benchmarks.quality --llama-python PYTHON

Among the formats, `Q8_0` is llama.cpp on that GGUF file, `@Q8_0` is tokenmill on it, and
`int8@Q8_0` is tokenmill's conversion of it.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchmarks.peers.gguf_files import gguf_file
from benchmarks.sides import PAIRINGS, pairing
from tests.support.real_models import SMOLLM2_360M
from tokenmill.checkpoint.source import ModelSource
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.models import open_model
from tokenmill.text.tokenizer.tokenizer import Tokenizer

HERE = Path(__file__).parent
TEXTS = {
    "Prose": HERE / "english.txt",
    "Code": HERE / "chart.py",
    "Licence": HERE.parent / "LICENSE",
}
NUM_TOKENS = 512  # Of each text.


def our_logits(model: str, name: str, texts: list[list[int]]) -> tuple[list[np.ndarray], int]:
    definition = open_model(ModelSource(model))
    options = RunnerOptions(max_model_len=NUM_TOKENS, quantization=pairing(name).quantization)
    runner = load_runner(definition.record(NUM_TOKENS), definition.vocab_size, options)
    with contextlib.closing(runner):
        return [runner.logits(tokens) for tokens in texts], runner.weight_bytes


def llama_logits(python: str, model: str, form: str, tokens: list[int]) -> tuple[np.ndarray, int]:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/tokens.npy", f"{folder}/logits.npy"]
        np.save(files[0], tokens)
        command = [python, "-m", "benchmarks.peers.llama_logits", model, form, *files]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        return np.load(files[1]), int(done.stdout)


def losses(logits: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
    """The mean KL divergence, and the share of positions with the same top token."""
    logprobs, reference = log_softmax(logits, axis=-1), log_softmax(exact, axis=-1)
    divergence = (np.exp(reference) * (reference - logprobs)).sum(axis=-1).mean()
    return divergence, (reference.argmax(axis=-1) == logprobs.argmax(axis=-1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_360M)
    parser.add_argument("--llama-python", default=sys.executable)
    parser.add_argument("--formats", nargs="+", default=["int8", "Q8_0", "int4", "Q4_0"])
    args = parser.parse_args()
    tokenizer = Tokenizer.load(ModelSource(args.model).folder())
    texts = [tokenizer.encode(path.read_text())[:NUM_TOKENS] for path in TEXTS.values()]
    exact, _ = our_logits(args.model, "16-bit", texts)
    print(f"{args.model}: the mean KL divergence from tokenmill's 16-bit.\n")
    print("| Format | Weights, MB |", " | ".join(TEXTS), "| Same top token |")
    print("|" + "---|" * (len(TEXTS) + 3))
    for name in args.formats:
        if name in PAIRINGS:
            engine, (logits, size) = "tokenmill", our_logits(args.model, name, texts)
        elif "@" in name:
            form = pairing(name).llama_format
            command = [args.llama_python, "-m", "benchmarks.peers.gguf_files", args.model, form]
            subprocess.run(command, check=True, stdout=sys.stderr)
            file = str(gguf_file(args.model, form))
            engine, (logits, size) = "tokenmill", our_logits(file, name, texts)
        else:
            runs = [llama_logits(args.llama_python, args.model, name, each) for each in texts]
            engine, logits, size = "llama.cpp", [each for each, _ in runs], runs[0][1]
        divergences, agreements = zip(*map(losses, logits, exact), strict=True)
        cells = " | ".join(f"{each:.4f}" for each in divergences)
        print(f"| {engine} {name} | {size / 1e6:,.0f} | {cells} | {np.mean(agreements):.1%} |")


if __name__ == "__main__":
    main()
