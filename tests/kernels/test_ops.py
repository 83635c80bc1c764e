"""Every target and format against the plain interpreter, and against itself bit for bit."""

import math
import random

import numpy as np
import pytest

from tests.kernels.programs import (
    WeightFile,
    chunk,
    load,
    random_program,
    relative_error,
    step_logits,
)
from tests.models.reference import run_program
from tokenmill import _native
from tokenmill.engine.step import NOT_FINITE, Step
from tokenmill.models import ops
from tokenmill.runner.formats import WeightPlan

TARGETS = _native.targets()
ALL_DTYPES = ("BF16", "F16", "F32")
# One rounding errs by about 2^-13 in int16, 1/150 in int8 and 1/11 in int4, and a pass has
# about a dozen. A misplaced value or scale makes the error about 1.
TOLERANCES = {None: 0.001, "int8": 0.04, "int4": 0.35}


def random_tokens(program, count, seed=0):
    return random.Random(seed).choices(range(program.ops[-1].head.outputs), k=count)


@pytest.mark.parametrize("quantization", TOLERANCES)
@pytest.mark.parametrize("seed", range(12))
def test_every_target_matches_the_reference_with_the_same_bits(
    tmp_path, monkeypatch, seed, quantization
):
    program = random_program(
        tmp_path, seed, ALL_DTYPES if seed % 4 == 3 else [ALL_DTYPES[seed % 4]]
    )
    tokens = random_tokens(program, 300)
    expected = run_program(program, tokens)
    monkeypatch.setattr(_native, "prefers_narrow", lambda _: seed % 3 == 1)  # Targets differ in it.
    # Seeds from 6 on take the default format, which on NEON is not that of the other targets.
    results = []
    for target in TARGETS[:1] if seed >= 6 and "neon" in TARGETS else TARGETS:
        monkeypatch.setenv("TOKENMILL_KERNELS", target)
        runner = load(program, quantization=quantization, dtype="float32" if seed < 6 else "half")
        assert runner.target == target
        # The portable kernels are slow; the self-test takes them past a segment.
        results.append(runner.logits(tokens[: 40 if target == "portable" != TARGETS[0] else None]))
    assert relative_error(results[0], expected) < TOLERANCES[quantization]
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0][: len(other)])


@pytest.mark.parametrize("target", TARGETS[:-1] or TARGETS)
@pytest.mark.parametrize("seed", range(9))
def test_chunks_neighbours_threads_and_stale_blocks_change_no_bit(
    tmp_path, monkeypatch, seed, target
):
    monkeypatch.setenv("TOKENMILL_KERNELS", target)
    program, quantization = random_program(tmp_path, seed), list(TOLERANCES)[seed % 3]
    rng = random.Random(seed)
    trunk = random_tokens(program, 560)
    forks = [0, 32, 272, 272, 512]
    sequences = [trunk] + [
        trunk[:at] + random_tokens(program, 45, i + 1) for i, at in enumerate(forks)
    ]
    alone = load(program, quantization=quantization, threads=1)
    expected = [alone.logits(tokens) for tokens in sequences]

    runner = load(program, quantization=quantization, threads=rng.choice([2, 3, 7]))
    runner.logits(random_tokens(program, 16, 99))
    runner.run(Step([], [(0, block) for block in range(runner.num_blocks)]))
    free = rng.sample(range(256), 256)
    tables = [[free.pop() for _ in range(35)]]
    tables += [tables[0][: at // 16] + [free.pop() for _ in range(3)] for at in forks]
    # The trunk goes first, in the same step as the first rows of those that fork from it.
    done, sizes = [0, *forks], [515] + [1] * len(forks)
    while live := [i for i, tokens in enumerate(sequences) if done[i] < len(tokens)]:
        chunks = [
            chunk(sequences[i], done[i], min(done[i] + sizes[i], len(sequences[i])), tables[i])
            for i in live
        ]
        wanted = [expected[i][c.start : c.end] for i, c in zip(live, chunks, strict=True)]
        np.testing.assert_array_equal(step_logits(runner, *chunks), np.vstack(wanted))
        for i, c in zip(live, chunks, strict=True):
            done[i], sizes[i] = c.end, rng.choice([1, 1, 1, 2, 5, 13])


def test_one_long_sequence_split_among_threads_gives_the_same_bits(tmp_path):
    program = random_program(tmp_path, 2)
    tokens, blocks = random_tokens(program, 600), list(range(38))
    runner = load(program, threads=5)
    expected = runner.logits(tokens)
    for position in 255, 256, 511, 599:
        row = step_logits(runner, chunk(tokens, position, position + 1, blocks))
        np.testing.assert_array_equal(row[0], expected[position])


def test_a_copied_block_continues_like_its_source(tmp_path):
    program = random_program(tmp_path, 1)
    tokens, runner = random_tokens(program, 30), load(program)
    expected = runner.logits(tokens)
    continued = step_logits(runner, chunk(tokens, 21, 30, [0, 9]), copies=[(1, 9)])
    np.testing.assert_array_equal(continued, expected[21:])


def product_of(folder, rows, weights, bias=None, activation=ops.Activation.NONE, **options):
    """rows @ weights.T through one linear op. Exact but for that op, if it is not quantised."""
    file = WeightFile(folder, 0)
    x, out, unused = ops.Columns(0, rows.shape[1]), ops.Columns(1, len(weights)), ops.Columns(2, 16)
    program = (
        ops.Embed(x, file.store(rows, "F32")),
        ops.CacheKv(unused, unused, 16),
        ops.Linear(x, out, (file.store(weights, "F32"),), bias, activation),
        ops.Logits(out, file.store(np.eye(len(weights)), "F32")),
    )
    runner = load(ops.Program(program, (x.width, out.width, 16)), len(weights), **options)
    return runner.logits(range(len(weights)))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("target", TARGETS)
def test_integer_sums_do_not_saturate_at_the_extremes(tmp_path, monkeypatch, target, quantization):
    monkeypatch.setenv("TOKENMILL_KERNELS", target)
    # The rotation turns a lone value into 64 of one size, so every code is at its limit.
    signs = np.where(np.arange(64) % 2, -1, 1)[:, None]
    rows = np.eye(64) * signs
    rows[63] = 0
    np.testing.assert_allclose(
        product_of(tmp_path, rows, np.eye(64), quantization=quantization), rows, atol=0.02
    )


@pytest.mark.parametrize(
    ("name", "error"),
    [("INT8", 0.009), ("INT8N", 0.012), ("INT6", 0.025), ("INT5", 0.047), ("INT4", 0.085)],
)
@pytest.mark.parametrize("target", TARGETS)
def test_a_product_errs_by_what_its_bits_allow(tmp_path, monkeypatch, target, name, error):
    monkeypatch.setenv("TOKENMILL_KERNELS", target)
    monkeypatch.setattr(WeightPlan, "_bands", lambda _, __, at: [(0, name if at == 2 else "F32")])
    rows, weights = np.random.default_rng(0).normal(size=(2, 64, 256))
    assert relative_error(product_of(tmp_path, rows, weights), rows @ weights.T) < error


@pytest.mark.parametrize("activation", [ops.Activation.GELU, ops.Activation.GELU_POLYNOMIAL])
def test_gelu_is_about_as_exact_as_fp32(tmp_path, monkeypatch, activation):
    x = np.float32([*np.linspace(-9, 9, 80 * 80 - 4), -1e4, -50, 50, 1e4]).reshape(80, 80)
    expected = x * np.vectorize(math.erfc)(np.float64(x) / -math.sqrt(2)) / 2
    results = []
    for target in TARGETS:
        monkeypatch.setenv("TOKENMILL_KERNELS", target)
        for bias in None, np.zeros(80, np.float32):  # Whole strips with a bias have their own path.
            results.append(product_of(tmp_path, x, np.eye(80), bias, activation))
            np.testing.assert_array_equal(results[-1], results[0])
    np.testing.assert_array_less(abs(results[0] - expected), 5e-7 * abs(x))


def test_fp32_weights_stay_exact(tmp_path):
    weights = np.eye(4) * (1 + 2**-23)
    np.testing.assert_array_equal(product_of(tmp_path, np.eye(4), weights), weights)


@pytest.mark.parametrize("target", TARGETS)
def test_int16_sums_do_not_overflow_when_row_and_weights_are_parallel(
    tmp_path, monkeypatch, target
):
    monkeypatch.setenv("TOKENMILL_KERNELS", target)
    # From one value to 64 equal ones, at lengths on both sides of a change of the weights' scale.
    rows = np.tril(np.ones((64, 64)))
    rows *= np.linspace(0.9990, 1.0002, 64)[:, None] / np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(
        product_of(tmp_path, rows, rows, dtype="half"), rows @ rows.T, rtol=2e-3
    )


@pytest.mark.parametrize("length", [1, 7, 96, 97, 200])
def test_an_encoders_attention_sums_do_not_overflow(tmp_path, monkeypatch, length):
    """Every weight and value is the largest, in whole tracts and in short ones."""
    file = WeightFile(tmp_path, 0)
    x, out, signs = ops.Columns(0, 32), ops.Columns(1, 32), np.resize([1.0, -1, -1], (32, 32))[:1]
    program = (
        ops.Embed(x, file.store(signs.repeat(32, axis=0), "F32")),
        ops.TextAttention(x, x, x, out, 32, 1.0, before=256, after=256, pass_rows=256),
        ops.Logits(out, file.store(np.eye(32), "F32")),
    )
    for target in TARGETS:
        monkeypatch.setenv("TOKENMILL_KERNELS", target)
        mixed = load(ops.Program(program, (32, 32))).logits([0] * length)
        np.testing.assert_allclose(mixed, signs.repeat(length, axis=0), rtol=1e-3)


@pytest.mark.parametrize("head_size", [16, 64, 256, 512])
@pytest.mark.parametrize("target", TARGETS)
def test_attention_sums_do_not_overflow(tmp_path, monkeypatch, target, head_size):
    """Queries are parallel to keys, and a segment has equal weights and the largest values."""
    monkeypatch.setenv("TOKENMILL_KERNELS", target)
    file = WeightFile(tmp_path, 0)
    x, out = ops.Columns(0, head_size), ops.Columns(1, head_size)
    program = ops.Program(
        (
            ops.Embed(x, file.store(np.ones((2, head_size)) * [[1], [-1]], "F32")),
            ops.CacheKv(x, x, head_size),
            ops.Attention(x, out, 0, 1 / head_size),
            ops.Logits(out, file.store(np.eye(2, head_size), "F32")),
        ),
        (head_size, head_size),
    )
    tokens = [0] * 256 + [1] * 30
    np.testing.assert_allclose(
        load(program).logits(tokens), run_program(program, tokens), atol=4e-3
    )


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "half"}, {"quantization": "int8"}, {"quantization": "int4"}]
)
@pytest.mark.parametrize("target", TARGETS)
def test_an_overflow_is_reported_for_its_sequence_alone(tmp_path, monkeypatch, target, options):
    monkeypatch.setenv("TOKENMILL_KERNELS", target)
    file = WeightFile(tmp_path, 0)
    x, h, out = (ops.Columns(index, 48) for index in range(3))
    program = (
        ops.Embed(x, file.store(np.vstack([np.ones((7, 48)), np.full(48, 1e17)]), "F32"), 1e4),
        ops.Norm(x, h, file.vector(48, 1), 1e-5),
        ops.Linear(h, out, (file.matrix(48, 48, "F32"),), activation=ops.Activation.SILU),
        ops.CacheKv(out, out, 16),
        ops.SelectRows(),
        ops.Attention(out, h, 0, 1.0, soft_cap=3.0),
        ops.Logits(h, file.matrix(8, 48, "F32"), soft_cap=3.0),
    )
    runner = load(ops.Program(program, (48, 48, 48)), **options)
    sound, overflowing = chunk([0, 1], 0, 2, [1]), [0, 0, 7, 0]
    before = runner.run(Step([sound]))
    assert NOT_FINITE not in [drawn.token for drawn in before]

    drawn = runner.run(Step([chunk(overflowing, 0, 4, [0]), sound]))
    assert [each.token == NOT_FINITE for each in drawn[:4]] == [False, False, True, True]
    assert drawn[4:] == before
    # The cache remembers it, so a prefix hit ends as the whole prompt did.
    assert runner.run(Step([chunk(overflowing, 3, 4, [0])]))[0].token == NOT_FINITE
    assert runner.run(Step([chunk([0, 1], 0, 2, [0])])) == before


def test_a_soft_cap_does_not_hide_infinite_logits(tmp_path):
    file, x = WeightFile(tmp_path, 0), ops.Columns(0, 16)
    table = file.store(np.vstack([np.ones(16), np.full(16, 1e20)]), "F32")
    program = ops.Embed(x, table), ops.CacheKv(x, x, 16), ops.Logits(x, table, soft_cap=3.0)
    drawn = load(ops.Program(program, (16,))).run(Step([chunk([0, 1], 0, 2, [0])]))
    assert [each.token == NOT_FINITE for each in drawn] == [False, True]


def test_rows_that_nobody_draws_from_change_no_other(tmp_path):
    program = random_program(tmp_path, 4)
    tokens, runner = random_tokens(program, 40), load(program)
    expected = runner.logits(tokens)
    chunks = [chunk(tokens, 0, 40, blocks) for blocks in ([0, 1, 2], [3, 4, 5], [6, 7, 8])]
    for each, positions in zip(chunks, [[3, 3, 20, 39], [], [0, 17]], strict=True):
        each.draws = [each.draws[position] for position in positions]
    np.testing.assert_array_equal(step_logits(runner, *chunks), expected[[3, 3, 20, 39, 0, 17]])


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_strips_that_are_cut_among_many_threads_give_the_same_bits(tmp_path, quantization):
    program = random_program(tmp_path, 3)
    tokens = list(range(17)) * 2
    alone = load(program, quantization=quantization, threads=1)
    for threads in 3, 16:
        runner = load(program, quantization=quantization, threads=threads)
        for rows in 7, 16, 34:
            work = chunk(tokens, 0, rows, [0, 1, 2])
            assert np.array_equal(step_logits(runner, work), step_logits(alone, work))
