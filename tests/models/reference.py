"""A plain interpreter of a program, in float64. It tells a model's mistakes from a kernel's."""

from dataclasses import replace

import numpy as np

from tests.support.gguf_model import Blocks
from tokenmill.models import ops


def run_program(program, tokens, *, round_weights=None, round_inputs=None):
    """The logits at every position of one sequence.

    The hooks stand in for quantisation, of each matrix and of the rows that multiply it.
    """
    positions = np.arange(len(tokens))
    buffers = [np.full((len(tokens), width), np.nan) for width in program.buffer_widths]

    cache = []  # Keys and values, as [heads, positions, head size], for each layer.

    def view(x):
        return buffers[x.buffer][:, x.offset : x.offset + x.width]

    def load(matrix):
        return round_weights(read_matrix(matrix)) if round_weights else read_matrix(matrix)

    def multiply(rows, matrix):
        return (round_inputs(rows) if round_inputs else rows) @ load(matrix).T

    def product(x, matrix, exact=False):
        return view(x) @ read_matrix(matrix).T if exact else multiply(view(x), matrix)

    def store(out, values, accumulate=False):
        view(out)[:] = view(out) + values if accumulate else values

    for op in program.ops:
        match op:
            case ops.Embed():
                values = load(op.table)[positions if op.by_position else tokens] * op.scale
                store(op.out, values, op.by_position)
            case ops.Overlay():
                pass  # Text has no spans.
            case ops.Norm():
                store(op.out, _norm(op, view(op.x)), op.accumulate)
            case ops.Linear():
                sums = np.hstack([product(op.x, part, op.exact) for part in op.parts])
                factor = view(op.out) if op.multiply else 1
                store(op.out, _activate(op, sums) * factor, op.accumulate)
            case ops.HeadLinear():
                heads = zip(np.hsplit(view(op.x), op.num_heads), _unstacked(op.parts), strict=True)
                store(op.out, np.hstack([multiply(*head) for head in heads]))
            case ops.Experts():
                values = _mix(op, view(op.x), view(op.logits), multiply)
                if op.shared:
                    gate = _apply(ops.Activation.SIGMOID, view(op.logits)[:, -1:])
                    values += gate * view(op.shared)
                store(op.out, values, op.accumulate)
            case ops.Elementwise():
                factor = view(op.out) if op.multiply else 1
                values = _apply(op.activation, view(op.x) * op.scale)
                store(op.out, values * factor, op.accumulate)
            case ops.Rotate():
                for x in filter(None, (op.q, op.k)):
                    store(x, _merge_heads(_rotate(_split_heads(view(x), op.head_size), op.rope)))
                if rule := op.rope.query_scale:
                    view(op.q)[:] *= 1 + rule.gain * np.log1p(positions // rule.period)[:, None]
            case ops.CacheKv():
                cache.append([_split_heads(view(x).copy(), op.head_size) for x in (op.k, op.v)])
            case ops.CacheLatent():
                keys = np.hstack([view(op.latent), view(op.rotated)])[None]
                cache.append([keys, keys[..., : op.latent.width]])
            case ops.Attention():
                (k, v), q = cache[op.layer], view(op.q)
                if op.q_rotated:
                    parts = (
                        np.hsplit(x, op.q.width // v.shape[2]) for x in (q, view(op.q_rotated))
                    )
                    q = np.hstack([part for head in zip(*parts, strict=True) for part in head])
                store(op.out, _attend(op, q, k, v))
            case ops.SelectiveScan():
                store(op.out, _selective_scan(op, view(op.xbc), view(op.steps)))
            case ops.Convolve():
                store(op.out, _convolve(op, view(op.x)))
            case ops.DeltaRule():
                store(op.out, _delta_rule(op, view(op.qkv), view(op.gates)))
            case ops.Logits():
                return _soft_cap(product(op.x, op.head) * op.scale, op.soft_cap)
    raise AssertionError("The program has no logits.")


def read_matrix(matrix):
    data = np.fromfile(
        matrix.path, np.uint8, matrix.outputs * matrix.row_bytes, offset=matrix.offset
    )
    values = _decode(data, matrix.dtype).astype(np.float64)
    if matrix.transposed:
        values = values.reshape(matrix.inputs, matrix.outputs).T
    values = values.reshape(matrix.outputs, matrix.inputs)
    if scales := matrix.scales:
        rows = np.arange(matrix.outputs) // scales.rows
        columns = np.arange(matrix.inputs) // scales.columns
        shape = rows[-1] + 1, columns[-1] + 1
        size = _table_bytes(matrix)
        table = _decode(
            np.fromfile(scales.path, np.uint8, size, offset=scales.offset), scales.dtype
        )
        values = values * table.reshape(shape)[np.ix_(rows, columns)]
    if matrix.order:
        values = values[np.frombuffer(matrix.order, np.int32)]
    if size := matrix.interleaved_heads:
        values = values.reshape(-1, size // 2, 2, matrix.inputs).swapaxes(1, 2)
    return values.reshape(matrix.outputs, matrix.inputs)


def _table_bytes(matrix):
    scales = matrix.scales
    count = -(-matrix.outputs // scales.rows) * -(-matrix.inputs // scales.columns)
    return count * {"E8M0": 1, "F32": 4}.get(scales.dtype, 2)


def _unstacked(parts):
    """A matrix for each expert of each part."""
    for part in parts:
        for index in range(part.count):
            scales = part.scales and replace(
                part.scales, offset=part.scales.offset + index * _table_bytes(part)
            )
            offset = part.offset + index * part.outputs * part.row_bytes
            yield replace(part, offset=offset, scales=scales, count=1)


def _decode(data, dtype):
    if dtype == "E8M0":
        return 2.0 ** (data.astype(int) - 127)
    if dtype == "F8_E4M3":
        return _small_floats(data.astype(int), exponent_bits=4, fraction_bits=3)
    if dtype == "MXFP4_SPLIT":
        codes = np.stack([data & 15, data >> 4], axis=-1).ravel().astype(int)
        return _small_floats(codes, exponent_bits=2, fraction_bits=1)
    return Blocks(dtype, data).values()


def _small_floats(codes, exponent_bits, fraction_bits):
    sign = 1 - 2 * (codes >> (exponent_bits + fraction_bits))
    exponent = (codes >> fraction_bits) % 2**exponent_bits
    significand = (exponent > 0) + codes % 2**fraction_bits / 2**fraction_bits
    return sign * significand * 2.0 ** (np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1))


def _norm(op, x):
    runs = x.reshape(len(x), -1, len(op.weight))
    if op.centered:
        runs = runs - runs.mean(-1, keepdims=True)
    runs = runs / np.sqrt((runs**2).mean(-1, keepdims=True) + op.eps) * op.weight
    return (runs if op.bias is None else runs + op.bias).reshape(x.shape)


def _activate(op, sums):
    sums = (sums if op.bias is None else sums + op.bias) * op.scale
    x, gate = np.hsplit(sums, 2) if op.gated else (sums, 1)
    return _apply(op.activation, x) * gate


def _apply(activation, x):
    match activation:
        case ops.Activation.SILU:
            return x / (1 + np.exp(-x))
        case ops.Activation.GELU_TANH:
            return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        case ops.Activation.RELU2:
            return np.maximum(x, 0) ** 2
        case ops.Activation.SIGMOID:
            return 1 / (1 + np.exp(-x))
    return x


def _route(routing, logits):
    """Each expert's weight for each row. It is zero if the row does not go there."""
    if routing.sigmoid:
        scores = _apply(ops.Activation.SIGMOID, logits)
    else:
        scores = np.exp(logits - logits.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    keys = scores if routing.choice_bias is None else scores + routing.choice_bias
    groups = keys.reshape(len(keys), routing.num_groups, -1)
    merits = np.sort(groups)[..., -2 if routing.sigmoid else -1 :].sum(-1)
    is_open = np.argsort(-merits, kind="stable").argsort() < routing.top_groups
    keys = np.where(is_open[..., None], groups, -np.inf).reshape(keys.shape)
    ranks = np.argsort(-keys, kind="stable").argsort()
    weights = scores * (ranks < routing.top_k)
    if routing.normalize:
        weights /= weights.sum(-1, keepdims=True) + routing.epsilon
    return weights * routing.scale * (1 if routing.expert_scales is None else routing.expert_scales)


def _mix(op, x, logits, multiply):
    count, gate_up = op.num_experts, list(_unstacked(op.gate_up))
    weights, out = _route(op.routing, logits[:, :count]), np.zeros((len(x), op.out.width))
    for expert, down in enumerate(_unstacked(op.down)):
        if not (rows := weights[:, expert] != 0).any():
            continue
        gate_up_bias, down_bias = (
            0 if bias is None else bias.reshape(count, -1)[expert]
            for bias in (op.gate_up_bias, op.down_bias)
        )
        sums = np.hstack([multiply(x[rows], part) for part in gate_up[expert::count]])
        gate, up = np.hsplit(sums + gate_up_bias, 2) if op.gated else (sums + gate_up_bias, 1)
        if clamp := op.clamp:
            gate, up = np.minimum(gate, clamp.limit), np.clip(up, -clamp.limit, clamp.limit)
            hidden = gate * _apply(ops.Activation.SIGMOID, clamp.slope * gate) * (up + 1)
        else:
            hidden = _apply(op.activation, gate) * up
        out[rows] += weights[rows, expert, None] * (multiply(hidden, down) + down_bias)
    return out


def _attend(op, q, k, v):
    length = len(q)
    q = _split_heads(q, k.shape[-1])
    k, v = (x.repeat(len(q) // len(x), axis=0) for x in (k, v))

    scores = _soft_cap(q @ k.swapaxes(1, 2) * op.scale, op.soft_cap)
    distance = np.arange(length)[:, None] - np.arange(length)
    scores[:, (distance < 0) | (distance >= (op.window or length))] = -np.inf
    sinks = -np.inf if op.sinks is None else op.sinks[:, None, None]
    top = np.maximum(scores.max(-1, keepdims=True), sinks)
    shares = np.exp(scores - top)
    return _merge_heads(shares / (shares.sum(-1, keepdims=True) + np.exp(sinks - top)) @ v)


def _convolve(op, x):
    taps = op.taps.reshape(-1, x.shape[1])
    padded = np.pad(x, [(len(taps) - 1, 0), (0, 0)])
    sums = sum(tap * padded[i : i + len(x)] for i, tap in enumerate(taps))
    sums = sums if op.bias is None else sums + op.bias
    return _apply(ops.Activation.SILU, sums) if op.silu else sums


def _delta_rule(op, qkv, gates):
    length, heads = len(qkv), len(op.rates)
    q, k = (x.reshape(length, -1, op.key_size) for x in np.hsplit(qkv[:, : -op.out.width], 2))
    v = qkv[:, -op.out.width :].reshape(length, heads, -1)
    sharing = heads // q.shape[1]
    q, k = (np.tile(x, (1, sharing, 1)) if op.tiled else x.repeat(sharing, 1) for x in (q, k))
    b, a = np.moveaxis(gates.reshape(length, -1, 2, op.gate_run), 2, 0).reshape(2, length, heads)
    decays = np.exp(-op.rates * np.logaddexp(0, a + op.step_bias))
    strengths = _apply(ops.Activation.SIGMOID, b)
    state, out = np.zeros((heads, op.key_size, v.shape[2])), np.empty_like(v)
    for at in range(length):
        state *= decays[at, :, None, None]
        change = strengths[at, :, None] * (v[at] - np.einsum("hk,hkv->hv", k[at], state))
        state += k[at, :, :, None] * change[:, None]
        out[at] = np.einsum("hk,hkv->hv", q[at], state)
    return out.reshape(length, -1)


def _selective_scan(op, xbc, steps):
    length, heads = steps.shape
    x = xbc[:, : op.out.width].reshape(length, heads, -1)
    b, c = (y.reshape(length, -1, op.state_size) for y in np.hsplit(xbc[:, op.out.width :], 2))
    b, c = (y.repeat(heads // y.shape[1], 1) for y in (b, c))
    steps = np.logaddexp(0, steps + op.step_bias)
    state, out = np.zeros((heads, op.state_size, x.shape[2])), x * op.skips[:, None]
    for at in range(length):
        state *= np.exp(-op.rates * steps[at])[:, None, None]
        state += b[at, :, :, None] * (steps[at, :, None] * x[at])[:, None]
        out[at] += np.einsum("hn,hnp->hp", c[at], state)
    return out.reshape(length, -1)


def _split_heads(x, head_size):
    return x.reshape(len(x), -1, head_size).swapaxes(0, 1)


def _merge_heads(x):
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def _rotate(x, rope):
    n = len(rope.frequencies)
    if rope.interleaved:
        x = np.concatenate([x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2], x[..., 2 * n :]], axis=-1)
    turns = np.exp(1j * np.outer(np.arange(x.shape[1]), rope.frequencies)) * rope.magnitude
    pairs = (x[..., :n] + 1j * x[..., n : 2 * n]) * turns
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * n :]], axis=-1)


def _soft_cap(x, cap):
    return x if cap is None else cap * np.tanh(x / cap)
