"""A prompt's attention pairs its products on AVX2. It must give the bits of single rows."""

import numpy as np
import pytest

from tests.kernels.programs import WeightFile, chunk, load, relative_error, step_logits
from tests.models.reference import run_program
from tokenmill.models import ops

_TWO = np.array([[1, 1], [1, -1]])
MIX = np.kron(np.kron(_TWO, _TWO), np.kron(_TWO, _TWO))


def attention_program(folder, table, scale, **options):
    size = table.shape[1]
    file = WeightFile(folder, 0)
    x, out = ops.Columns(0, size), ops.Columns(1, size)
    steps = (
        ops.Embed(x, file.store(table, "F32")),
        ops.CacheKv(x, x, size),
        ops.Attention(x, out, 0, scale, **options),
        ops.Logits(out, file.store(np.eye(size), "F32")),
    )
    return ops.Program(steps, (size, size))


def extreme_rows(size):
    """Once mixed, each has the largest codes, with every sign, in dimensions that are paired."""
    mixed = np.zeros((size, size))
    mixed[:, :4] = np.random.default_rng(0).choice([-1, 1], (size, 4))
    mixed[0] = np.roll(mixed[0], 4)  # No other row attends to this one.
    return (mixed.reshape(size, -1, 16) @ MIX).reshape(size, size) / 4


@pytest.mark.parametrize("options", [{}, {"window": 90}, {"soft_cap": 20.0}])
@pytest.mark.parametrize("scale", [1e-3, 8.0])  # Equal weights, and a few of the largest.
@pytest.mark.parametrize("size", [48, 128])
def test_the_largest_codes_and_foreign_bytes_change_no_bit(tmp_path, size, scale, options):
    rng = np.random.default_rng(size)
    program = attention_program(tmp_path, extreme_rows(size), scale, **options)
    tokens, blocks = rng.integers(size, size=331).tolist(), list(range(21))
    runner = load(program, threads=1)

    def logits(cuts):
        for block in blocks:
            view = np.frombuffer(runner.view(block), np.uint8)
            view[:] = rng.integers(256, size=len(view))
        pieces = zip([0, *cuts], [*cuts, len(tokens)], strict=True)
        return np.vstack([step_logits(runner, chunk(tokens, *each, blocks)) for each in pieces])

    alone = logits(range(1, len(tokens)))
    assert relative_error(alone, run_program(program, tokens)) < 1e-3
    for cuts in [], [83, 101, 167, 250, 269], [141, 300]:
        np.testing.assert_array_equal(logits(cuts), alone)
