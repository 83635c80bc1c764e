"""Tells whether two ways to a model's files lead to the same model."""

import contextlib

from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner


def weight_digest(model):
    options = RunnerOptions(max_model_len=64, threads=1)
    with contextlib.closing(load_runner(model.record(64), model.vocab_size, options)) as runner:
        return runner.weight_digest
