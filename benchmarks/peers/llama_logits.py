"""Saves llama.cpp's logits after each of some tokens, and prints the bytes of its weights."""

import argparse
import os

import llama_cpp as ll
import numpy as np

from benchmarks.peers.llama_speed import Llama


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "form", "tokens_file", "logits_file":
        parser.add_argument(name)
    args = parser.parse_args()
    llama = Llama(args.model, args.form, len(os.sched_getaffinity(0)))
    tokens = np.load(args.tokens_file).tolist()
    context = llama.context(len(tokens), 1, False, True)
    rows = llama.decode(context, [(token, at, 0, True) for at, token in enumerate(tokens)])
    np.save(args.logits_file, np.stack([llama.logits(context, row) for row in rows]))
    print(ll.llama_model_size(llama.model))


if __name__ == "__main__":
    main()
