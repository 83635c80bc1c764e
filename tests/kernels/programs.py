"""Random programs of any shape, written straight as ops."""

from dataclasses import replace

import numpy as np

from tests.support.safetensors_file import stored_bytes
from tokenmill.checkpoint.tensors import Matrix
from tokenmill.engine.step import Chunk, Draw, Sampling, Step, pool_width
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.models import ops

GREEDY = Sampling()


class WeightFile:
    def __init__(self, folder, seed):
        self.path = folder / "weights"
        self.path.write_bytes(b"x")  # Nothing that follows is aligned.
        self.random = np.random.default_rng(seed)

    def append(self, data):
        """Returns its offset."""
        offset = self.path.stat().st_size
        with self.path.open("ab") as file:
            file.write(data)
        return offset

    def store_blocks(self, blocks):
        offset = self.append(blocks.data.tobytes())
        return Matrix(f"at-{offset}", self.path, offset, blocks.dtype, *blocks.values().shape)

    def store(self, values, dtype="BF16", transposed=False):
        offset = self.append(stored_bytes(values.T if transposed else values, dtype))
        return Matrix(f"at-{offset}", self.path, offset, dtype, *values.shape, transposed)

    def matrix(self, outputs, inputs, dtype="BF16", transposed=False):
        values = self.random.normal(0, inputs**-0.5, (outputs, inputs))
        return self.store(values, dtype, transposed)

    def vector(self, length, mean=0.0):
        return self.random.normal(mean, 0.2, length).astype(np.float32)


def random_program(folder, seed, dtypes=("BF16",)):
    """Two layers, in which the seed picks every size and every option of every op."""
    file = WeightFile(folder, seed)

    def pick(*options):
        return options[file.random.integers(len(options))]

    def matrix(outputs, inputs):
        return file.matrix(outputs, inputs, pick(*dtypes), pick(False, False, True))

    def norm(x, out, length, accumulate=False):
        bias = pick(None, file.vector(length))
        return ops.Norm(x, out, file.vector(length, 1), 1e-5, bias, pick(False, True), accumulate)

    def linear(x, out, *sizes, **options):
        bias = pick(None, file.vector(sum(sizes)))
        return ops.Linear(x, out, tuple(matrix(size, x.width) for size in sizes), bias, **options)

    vocab, width, inner = (int(size) for size in file.random.integers(17, 150, 3))
    head_size, kv_heads, group = pick(16, 48, 64, 80, 256), pick(1, 2), pick(1, 3, 7)
    kv_width = kv_heads * head_size
    q_width = group * kv_width
    widths = (width, width, q_width + 2 * kv_width, q_width, inner)
    x, h, qkv, heads, hidden = (ops.Columns(index, size) for index, size in enumerate(widths))
    q, k, v = (
        ops.Columns(2, q_width),
        ops.Columns(2, kv_width, q_width),
        ops.Columns(2, kv_width, q_width + kv_width),
    )
    pairs = pick(head_size // 2, 5)
    query_scale = ops.QueryScale(0.3, 50) if seed % 4 == 1 else None
    sinks = np.linspace(4, -2, group * kv_heads, dtype=np.float32) if seed % 2 == 0 else None
    rope = ops.Rope((0.7 ** np.arange(pairs)).astype(np.float32), pick(1.0, 1.2), query_scale)

    table = matrix(vocab, width)
    program = [ops.Embed(x, table, width**0.5), ops.Embed(x, matrix(640, width), 2.0, True)]
    for layer, window in enumerate([None, pick(1, 20, 270)]):
        gated = pick(False, True)
        activation = pick(ops.Activation.SILU, ops.Activation.GELU_TANH)
        program += [
            norm(x, h, width),
            linear(h, qkv, q_width, kv_width, kv_width),
            norm(k, k, head_size),
            *pick(*[[ops.Rotate(q, k, head_size, rope)]] * 2, []),
            ops.CacheKv(k, v, head_size),
            *[ops.SelectRows()] * layer,
            ops.Attention(q, heads, layer, head_size**-0.5, window, pick(None, 2.0), sinks),
            ops.Elementwise(q, heads, ops.Activation.SIGMOID, multiply=True),
            linear(heads, h, width),
            norm(h, x, width, accumulate=True),
            linear(x, hidden, *[inner] * (1 + gated), activation=activation, gated=gated),
            linear(hidden, x, width, accumulate=True, scale=0.75 if seed % 2 else 1.0),
            ops.Elementwise(h, x, list(ops.Activation)[seed % 4], accumulate=True, scale=0.3),
        ]
    program += [
        norm(x, h, width),
        ops.Logits(h, pick(table, matrix(vocab, width)), pick(None, 4.0), 0.5 if seed % 3 else 1.0),
    ]
    return ops.Program(tuple(program), widths)


def program_with_logits(folder, table):
    """A program whose logits after token t are exactly table[t]."""
    count = len(table)
    file = WeightFile(folder, 0)
    x, unused = ops.Columns(0, count), ops.Columns(1, 16)
    program = (
        ops.Embed(x, file.store(np.eye(len(table[0]), count), "F32")),
        ops.CacheKv(unused, unused, 16),
        ops.Logits(x, file.store(np.array(table).T, "F32")),
    )
    return ops.Program(program, (count, 16))


def load(program, vocab_size=None, **options):
    options = {"max_model_len": 640, "num_blocks": 256, "threads": 2} | options
    return load_runner(
        program, vocab_size or program.ops[-1].head.outputs, RunnerOptions(**options)
    )


def step_logits(runner, *chunks, copies=()):
    """Copies, and chunks with a single table, count blocks as `runner.tables_for` does."""
    width = pool_width(runner.cache_groups)
    copies = [(a * width + i, b * width + i) for a, b in copies for i in range(width)]
    chunks = [
        replace(c, tables=runner.tables_for(*c.tables)) if len(c.tables) == 1 else c for c in chunks
    ]
    out = np.empty((sum(len(c.draws) for c in chunks), runner.vocab_size), np.float32)
    runner.model.compute_logits(Step(chunks, copies), out)
    return out


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def chunk(tokens, start, end, blocks):
    return Chunk(
        tokens, len(tokens), start, end, [blocks], [Draw(p, GREEDY) for p in range(start, end)]
    )
