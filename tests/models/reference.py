"""A plain interpreter of a program, in float64. It tells a model's mistakes from a kernel's."""

import numpy as np

from tokenmill.models import ops


def run_program(program, tokens, *, round_weights=None, round_inputs=None):
    """The logits at every position of one sequence.

    The hooks stand in for quantisation, of each matrix and of the rows that multiply it.
    """
    positions = np.arange(len(tokens))
    buffers = [np.full((len(tokens), width), np.nan) for width in program.buffer_widths]

    def view(rows):
        return buffers[rows.buffer][:, rows.offset : rows.offset + rows.width]

    def load(matrix):
        return round_weights(read_matrix(matrix)) if round_weights else read_matrix(matrix)

    def product(rows, matrix):
        return (round_inputs(view(rows)) if round_inputs else view(rows)) @ load(matrix).T

    def store(rows, values, accumulate=False):
        view(rows)[:] = view(rows) + values if accumulate else values

    for op in program.ops:
        match op:
            case ops.Embed():
                values = load(op.table)[positions if op.by_position else tokens] * op.scale
                store(op.out, values, op.by_position)
            case ops.Norm():
                store(op.out, _norm(op, view(op.x)), op.accumulate)
            case ops.Linear():
                sums = np.hstack([product(op.x, part) for part in op.parts])
                store(op.out, _activate(op, sums), op.accumulate)
            case ops.Attention():
                store(op.out, _attend(op, view(op.q), view(op.k), view(op.v)))
            case ops.Logits():
                return _soft_cap(product(op.x, op.head), op.soft_cap)
    raise AssertionError("The program has no logits.")


def read_matrix(matrix):
    element = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}[matrix.dtype]
    values = np.fromfile(matrix.path, element, matrix.outputs * matrix.inputs, offset=matrix.offset)
    if matrix.dtype == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if matrix.transposed:
        return values.reshape(matrix.inputs, matrix.outputs).T.astype(np.float64)
    return values.reshape(matrix.outputs, matrix.inputs).astype(np.float64)


def _norm(op, x):
    runs = x.reshape(len(x), -1, len(op.weight))
    if op.centered:
        runs = runs - runs.mean(-1, keepdims=True)
    runs = runs / np.sqrt((runs**2).mean(-1, keepdims=True) + op.eps) * op.weight
    return (runs if op.bias is None else runs + op.bias).reshape(x.shape)


def _activate(op, sums):
    sums = sums if op.bias is None else sums + op.bias
    x, gate = np.hsplit(sums, 2) if op.gated else (sums, 1)
    if op.activation is ops.Activation.SILU:
        x = x / (1 + np.exp(-x))
    elif op.activation is ops.Activation.GELU_TANH:
        x = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x * gate


def _attend(op, q, k, v):
    length = len(q)
    q, k, v = (x.reshape(length, -1, op.head_size).swapaxes(0, 1) for x in (q, k, v))
    q, k = _rotate(q, op.rope), _rotate(k, op.rope)  # [heads, positions, head size]
    k, v = (x.repeat(len(q) // len(x), axis=0) for x in (k, v))

    scores = _soft_cap(q @ k.swapaxes(1, 2) * op.scale, op.soft_cap)
    distance = np.arange(length)[:, None] - np.arange(length)
    scores[:, (distance < 0) | (distance >= (op.window or length))] = -np.inf
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(length, -1)


def _rotate(x, rope):
    if rope is None:
        return x
    n = len(rope.frequencies)
    turns = np.exp(1j * np.outer(np.arange(x.shape[1]), rope.frequencies)) * rope.magnitude
    pairs = (x[..., :n] + 1j * x[..., n : 2 * n]) * turns
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * n :]], axis=-1)


def _soft_cap(x, cap):
    return x if cap is None else cap * np.tanh(x / cap)
