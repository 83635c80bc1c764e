"""Runs a few layers of each family at a published model's widths, against transformers in float32.

python -m benchmarks.real_widths [NAME ...] [--llama-python PYTHON]

transformers saves random weights under its own tensor names. The check fails if any logprob of the
five likeliest tokens at any position differs by more than 0.005. A NAME may also be a small case of
tests/models/cases.py. With --llama-python, an environment with llama-cpp-python, the checkpoint is
also written as a GGUF file, on which tokenmill and llama.cpp must agree.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.widths import MODELS, NUM_TOKENS
from tests.models.cases import CASES, LENGTH
from tests.models.conftest import save_random_model
from tests.models.gguf.converter import convert
from tokenmill.checkpoint.source import ModelSource
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.models import open_model

TOP = 5
TOLERANCE = 0.005
LLAMA_TOLERANCE = 0.05  # llama.cpp keeps keys and values in fp16, and reads GELU from a table.


def our_logits(
    path: Path, tokens: list[int], threads: int, overrides: dict | None = None
) -> np.ndarray:
    model = open_model(ModelSource(path), overrides)
    options = RunnerOptions(max_model_len=len(tokens), threads=threads)
    runner = load_runner(model.record(len(tokens)), model.vocab_size, options)
    with contextlib.closing(runner):
        return runner.logits(tokens)


def llama_logits(python: str, path: Path, tokens: list[int]) -> np.ndarray:
    tokens_file, logits_file = path.with_name("tokens.npy"), path.with_name("logits.npy")
    np.save(tokens_file, tokens)
    command = [python, "-m", "benchmarks.peers.llama_logits", path, "", tokens_file, logits_file]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"llama.cpp failed:\n{done.stderr[-2000:]}")
    return np.load(logits_file)


def largest_error(logits: np.ndarray, expected: np.ndarray) -> float:
    ours, theirs = (torch.tensor(each).double().log_softmax(-1) for each in (logits, expected))
    return (ours - theirs).gather(-1, theirs.topk(TOP).indices).abs().max().item()


def check(name: str, folder: Path, threads: int, llama_python: str | None) -> bool:
    config, length = (MODELS[name], NUM_TOKENS) if name in MODELS else (CASES[name], LENGTH)
    saved = save_random_model(folder, config, "bfloat16", length, shard_size="1GB")
    error = largest_error(our_logits(folder, saved.tokens, threads), saved.logits)
    line, passed = f"{name:<28} transformers {error:.4f}", error <= TOLERANCE
    if llama_python:
        path = convert(folder, folder / "model.gguf", "F32")
        overrides = None
        if config["model_type"] == "gpt_oss":  # llama.cpp rounds the ends of the YaRN ramp.
            scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
            overrides = {"rope_scaling": scaling | {"truncate": True}}
        ours = our_logits(path, saved.tokens, threads, overrides)
        error = largest_error(ours, llama_logits(llama_python, path, saved.tokens))
        line, passed = f"{line}  llama.cpp {error:.4f}", passed and error <= LLAMA_TOLERANCE
    print(line + ("" if passed else "  FAILED"), flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--llama-python", metavar="PYTHON")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    for name in set(args.names) - MODELS.keys() - CASES.keys():
        parser.error(f"no model or case is named {name}")

    transformers.logging.disable_progress_bar()
    print(f"The largest error in a logprob of the top {TOP}, against:")
    results = []
    for name in args.names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check(name, Path(folder), args.threads, args.llama_python))
    if not all(results):
        raise SystemExit("The check failed.")


if __name__ == "__main__":
    main()
