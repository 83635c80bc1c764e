"""What each weight format loses against 16-bit, for tokenmill and for llama.cpp, on English prose.

python -m benchmarks.quality --llama-python PYTHON
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchmarks.sides import PAIRINGS
from tests.support.real_models import SMOLLM2_360M
from tokenmill.checkpoint.source import ModelSource
from tokenmill.models import open_model
from tokenmill.runner.load import RunnerOptions, load_runner
from tokenmill.text.tokenizer.tokenizer import Tokenizer

TEXT = Path(__file__).with_name("english.txt")


def our_logits(model: str, quantization: str | None, tokens: list[int]) -> tuple[np.ndarray, int]:
    definition = open_model(ModelSource(model))
    options = RunnerOptions(max_model_len=len(tokens), quantization=quantization)
    runner = load_runner(definition.record(len(tokens)), definition.vocab_size, options)
    return runner.logits(tokens), runner.weight_bytes


def llama_logits(python: str, model: str, form: str, tokens: list[int]) -> tuple[np.ndarray, int]:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/tokens.npy", f"{folder}/logits.npy"]
        np.save(files[0], tokens)
        command = [python, "-m", "benchmarks.peers.llama_logits", model, form, *files]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        return np.load(files[1]), int(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_360M)
    parser.add_argument("--llama-python", default=sys.executable)
    args = parser.parse_args()
    tokens = Tokenizer.load(ModelSource(args.model).folder()).encode(TEXT.read_text())
    print(f"{args.model}, {len(tokens)} tokens. Each engine is compared with its own 16-bit.\n")
    print("| Format | Weights, MB | Mean KL divergence | Same top token |\n|---|---|---|---|")
    references: dict[str, np.ndarray] = {}
    for name, (quantization, llama_format) in PAIRINGS.items():
        for engine, label, (logits, num_bytes) in (
            ("tokenmill", name, our_logits(args.model, quantization, tokens)),
            (
                "llama.cpp",
                llama_format,
                llama_logits(args.llama_python, args.model, llama_format, tokens),
            ),
        ):
            logprobs = log_softmax(logits, axis=1)
            reference = references.setdefault(engine, logprobs)
            if quantization:
                divergence = (np.exp(reference) * (reference - logprobs)).sum(axis=1).mean()
                agreement = (reference.argmax(axis=1) == logprobs.argmax(axis=1)).mean()
                size = f"{num_bytes / 1e6:,.0f}"
                print(f"| {engine} {label} | {size} | {divergence:.4f} | {agreement:.1%} |")


if __name__ == "__main__":
    main()
