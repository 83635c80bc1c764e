"""A prompt's attention pairs its products on AVX2 and Zen 5. It must give single rows' bits."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.programs import WeightFile, chunk, load, relative_error, step_logits
from tests.models.reference import run_program
from tokenmill import _native
from tokenmill.models import ops

BLOCKS = list(range(21))
_TWO = np.array([[1, 1], [1, -1]])
MIX = np.kron(np.kron(_TWO, _TWO), np.kron(_TWO, _TWO))
TARGETS = [t for t in _native.targets() if t in {_native.targets()[0], "zen5", "avx2"}]


@pytest.fixture(autouse=True, params=TARGETS)
def target(request, monkeypatch):
    monkeypatch.setenv("TOKENMILL_KERNELS", request.param)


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


def in_chunks(runner, tokens, cuts):
    pieces = zip([0, *cuts], [*cuts, len(tokens)], strict=True)
    return np.vstack([step_logits(runner, chunk(tokens, *each, BLOCKS)) for each in pieces])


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
    tokens = rng.integers(size, size=331).tolist()
    runner = load(program, threads=1)

    def logits(cuts):
        for block in BLOCKS:
            view = np.frombuffer(runner.view(block), np.uint8)
            view[:] = rng.integers(256, size=len(view))
        return in_chunks(runner, tokens, cuts)

    alone = logits(range(1, len(tokens)))
    assert relative_error(alone, run_program(program, tokens)) < 1e-3
    for cuts in [], [83, 101, 167, 250, 269], [141, 300]:
        np.testing.assert_array_equal(logits(cuts), alone)


@pytest.mark.parametrize(("size", "rotated"), [(16, 0), (80, 0), (96, 16), (512, 0), (512, 64)])
def test_the_longest_heads_do_not_overflow(tmp_path, size, rotated):
    """Once mixed, every code is as large as the bound on the length allows."""
    rng = np.random.default_rng(size)
    signs = rng.choice([-1.0, 1.0], (size, 1)) * np.ones(size)
    table = (signs.reshape(size, -1, 16) @ MIX).reshape(size, size) / 4
    program = attention_program(tmp_path, table, 1 / size)
    if rotated:
        embed, cache, attention, logits = program.ops
        part = ops.Columns(0, rotated)
        steps = embed, ops.CacheLatent(cache.k, part), replace(attention, q_rotated=part), logits
        program = replace(program, ops=steps)
    tokens, runner = rng.integers(size, size=300).tolist(), load(program, threads=1)
    alone = in_chunks(runner, tokens, range(1, len(tokens)))
    assert relative_error(alone, run_program(program, tokens)) < 1e-3
    np.testing.assert_array_equal(in_chunks(runner, tokens, [101]), alone)


@pytest.mark.parametrize("cuts", [[], range(1, 330)])
def test_an_overflow_reaches_just_the_rows_that_see_it(tmp_path, cuts):
    table = np.random.default_rng(0).normal(size=(48, 48))
    table[0] *= 1e30
    runner = load(attention_program(tmp_path, table, 0.1, window=100), threads=1)
    tokens = [1 + position % 47 for position in range(330)]
    expected = in_chunks(runner, tokens, cuts)
    tokens[203] = 0
    logits, sees = in_chunks(runner, tokens, cuts), np.s_[203:303]
    assert np.isnan(logits[sees]).all()
    np.testing.assert_array_equal(np.delete(logits, sees, 0), np.delete(expected, sees, 0))
