"""A screen of the output matrix changes no draw."""

import random
from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import hadamard

from tests.kernels.programs import WeightFile, load
from tests.support.gguf_model import quantized, random_blocks
from tokenmill import _native
from tokenmill.checkpoint.adapter import Change
from tokenmill.checkpoint.adapter_names import HEAD
from tokenmill.engine.step import Adapter, Chunk, Draw, Sampling, Step
from tokenmill.models import ops

VOCAB, WIDTH, NUM_STATES = 2011, 256, 48
NOT_FINITE = -1
NUM_WAKES = 70  # Enough to copy every strip.
GREEDY, TOP_K = Sampling(), Sampling(temperature=50, top_k=5)
FORMATS = {
    "int16": {"stored": "F32", "dtype": "half"},
    "bf16": {"stored": "BF16", "dtype": "float32"},
    "f32": {"stored": "F32"},
    "int8": {"stored": "F32", "quantization": "int8"},
    "q8_0": {"stored": "Q8_0"},
    "q6_k": {"stored": "Q6_K"},
}


class Pair:
    """A model whose state after token t is states[t], without a screen and with a whole one."""

    def __init__(
        self,
        folder,
        head,
        states,
        stored="BF16",
        cap=None,
        scale=1.0,
        num_wakes=NUM_WAKES,
        **options,
    ):
        file = WeightFile(folder, 0)
        x, unused = ops.Columns(0, WIDTH), ops.Columns(1, 16)
        if stored == "Q8_0":
            matrix = file.store_blocks(quantized(head.astype(np.float32), stored))
        elif stored == "Q6_K":
            matrix = file.store_blocks(q6_k_with_ties(len(head)))
        else:
            matrix = file.store(head, stored)
        program = (
            ops.Embed(x, file.store(np.resize(states, head.shape) / 256, "F32"), 256.0),
            ops.CacheKv(unused, unused, 16),
            ops.Logits(x, matrix, cap, scale),
        )
        runners = []
        for switch in "01":
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TOKENMILL_SCREEN", switch)
                runners.append(load(ops.Program(program, (WIDTH, 16)), VOCAB, **options))
        self.plain, self.screened = runners
        for _ in range(num_wakes):
            self.wake()

    def wake(self):
        """An easy draw, after which the screen does not sit out the next."""
        self.screened.run(step_of([0], GREEDY, mask=b"\1" + bytes(VOCAB // 8)))

    def draw(self, step):
        drawn = self.screened.run(step)
        assert drawn == self.plain.run(step)
        return [each.token for each in drawn]

    def is_screened(self, step):
        jobs = [list(map(len, it.model.time_tasks(step)[1])) for it in (self.plain, self.screened)]
        return jobs[0] != jobs[1]


def q6_k_with_ties(count):
    """Each row is one of 200, with one weight changed by the least step."""
    blocks, rng = random_blocks("Q6_K", count, WIDTH), np.random.default_rng(0)
    rows = blocks.data.reshape(count, -1)
    rows[:] = rows[rng.integers(200, size=count)]
    rows[np.arange(count), rng.integers(128, size=count)] ^= 1
    return blocks


def step_of(tokens, sampling, rows=1, seed=0, **fields):
    start, end = len(tokens) - rows, len(tokens)
    draws = [Draw(position, sampling, seed, **fields) for position in range(start, end)]
    return Step([Chunk(tokens, 1, start, end, [[0] * 9], draws)])


def near_ties(rng, spread):
    """Each state has 12 tokens, anywhere in the matrix, that differ by less than a screen sees."""
    head = rng.normal(0, 1, (VOCAB + 70, WIDTH))
    states = rng.normal(0, 1, (NUM_STATES, WIDTH))
    for state, tokens in zip(states, rng.permutation(VOCAB)[:576].reshape(-1, 12), strict=True):
        others = rng.normal(0, spread, (12, WIDTH))
        head[tokens] = state + others - np.outer(others @ state, state) / (state @ state)
    head[VOCAB:] *= 100  # No token has these rows.
    return head, states


def random_step(rng, best):
    tokens = [rng.choice(best) for _ in range(8)] + rng.choices(range(NUM_STATES), k=4)
    sampling = Sampling(
        temperature=rng.choice([0, 0, 0.7, 100]),
        top_k=rng.choice([1, 2, 5, 13]),
        top_p=rng.choice([1, 0.8]),
        min_p=rng.choice([0, 0.1]),
        repetition_penalty=rng.choice([1, 1, 1, 3, 0.5]),
        presence_penalty=rng.choice([0, 0, 0, 90, -90]),
        frequency_penalty=rng.choice([0, 0, 0, 90, -90]),
        logit_bias=rng.choice([(), (), ((rng.randrange(VOCAB), 200.0), (best[0], -200.0))]),
    )
    allowed = np.random.default_rng(rng.randrange(99)).random(VOCAB) < rng.choice([0, 2e-3, 0.5])
    mask = rng.choice([None, None, np.packbits(allowed, bitorder="little").tobytes()])
    banned = rng.choice([(), (), tuple(best[::2]), tuple(range(rng.randrange(2), VOCAB))])
    rows = rng.choice([1, 1, 2, 4])
    return step_of(tokens, sampling, rows, rng.randrange(2**40), mask=mask, banned=banned)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "is_narrow"),
    [(name, False) for name in FORMATS] + [(name, True) for name in ("int8", "q8_0", "q6_k")],
)
def test_near_ties_under_any_rules(tmp_path, monkeypatch, name, is_narrow, seed):
    monkeypatch.setattr(_native, "prefers_narrow", lambda _: is_narrow)  # Targets differ in it.
    targets = _native.targets()
    monkeypatch.setenv("TOKENMILL_KERNELS", targets[seed % len(targets)])
    rng = random.Random(f"{name} {seed}")
    head, states = near_ties(np.random.default_rng(seed), [0, 1e-3, 0.5][seed % 3])
    pair = Pair(
        tmp_path,
        head,
        states,
        cap=rng.choice([None, 4.0, 100.0]),
        scale=rng.choice([1.0, 0.3]),
        threads=rng.choice([1, 1, 3]),
        **FORMATS[name],
    )
    best = (head[:VOCAB] @ states.T).argmax(0).tolist()
    num_screened = 0
    for _ in range(150):
        step = random_step(rng, best)
        num_screened += pair.is_screened(step)
        for _ in range(2):
            pair.wake()
        pair.draw(step)
        for _ in range(2):
            pair.wake()
    assert num_screened >= 15


@pytest.mark.parametrize("dtype", ["half", "float32"])
@pytest.mark.parametrize("hidden_in", ["weights", "state"])
def test_a_winner_that_rounding_hides_as_far_as_it_can(tmp_path, dtype, hidden_in):
    """What the screen drops lies wholly along the other side, so the bound is reached."""
    rng = np.random.default_rng(0)
    signs, peaks = rng.choice([-1.0, 1.0], WIDTH), np.zeros(WIDTH)
    signs[::64], peaks[::64] = 0, 1
    if hidden_in == "weights":
        state, winner = signs, peaks + signs * 0.45 / 32
        decoy = signs * 0.44 / 32
    else:
        state, winner = peaks + signs * 0.45 / 127, signs
        decoy = peaks * 0.44 / 127 * 63
    rotation = np.kron(np.eye(WIDTH // 64), hadamard(64)) / 8
    head = np.zeros((VOCAB, WIDTH))
    head[5:1200:32], head[1500] = decoy @ rotation, winner @ rotation
    pair = Pair(tmp_path, head, [state @ rotation], "F32", dtype=dtype, threads=1)
    step = step_of([0], GREEDY)
    assert pair.draw(step) == [1500]
    assert any(pair.is_screened(step) for _ in range(2))


@pytest.mark.parametrize("name", ["int16", "f32", "int8"])
@pytest.mark.parametrize("value", [3e38, -3e38, -1e20, 1e-42])
def test_an_extreme_weight_counts_even_where_the_mask_forbids(tmp_path, name, value):
    head, states = near_ties(np.random.default_rng(0), 0.5)
    head[1000, :3] = value
    pair = Pair(tmp_path, head, abs(states), cap=30.0, threads=1, **FORMATS[name])
    mask = b"\xff" * 100 + bytes(200)
    tokens = {pair.draw(step_of([t], GREEDY, mask=mask))[0] for t in range(NUM_STATES)}
    if name == "f32":
        assert (NOT_FINITE in tokens) == (abs(value) > 1e30)


@pytest.mark.parametrize("name", ["int16", "f32", "int8"])
@pytest.mark.parametrize("size", [1e-36, 1e-18, 1, 1e11, 1e25])
def test_states_and_weights_of_any_size(tmp_path, name, size):
    head, states = near_ties(np.random.default_rng(0), 1e-3)
    factors = [1, 0, 1e40, 1e-35, 1e-20, 1e-7, 1e-6, 1e7, 1e12, 1e19, 1e37]  # 1e40 overflows.
    states *= np.resize(factors, (NUM_STATES, 1))
    pair = Pair(tmp_path, head * size, states, threads=1, **FORMATS[name])
    for token in range(NUM_STATES):
        pair.draw(step_of([token], GREEDY))
        pair.draw(step_of([token], TOP_K, seed=token))
    assert pair.draw(step_of([2], GREEDY)) == [NOT_FINITE]


def test_draws_that_need_every_logit_get_them(tmp_path):
    pair = Pair(tmp_path, *near_ties(np.random.default_rng(0), 0.5), threads=1)
    for sampling in (
        replace(GREEDY, num_logprobs=0),
        replace(GREEDY, allowed_token_ids=(5, 900)),
        replace(GREEDY, ruled_out=((0, 2000),)),
        replace(GREEDY, timestamps_from=1000),
        replace(TOP_K, top_k=0, top_p=0.9),
        replace(TOP_K, top_k=500),
    ):
        pair.draw(step_of([1], sampling))
        assert not pair.is_screened(step_of([1], sampling))
    assert not pair.is_screened(step_of([1] * 5, GREEDY, rows=5))
    assert np.array_equal(pair.screened.logits([1]), pair.plain.logits([1]))
    assert pair.is_screened(step_of([1], GREEDY))
    assert pair.screened.weight_digest == pair.plain.weight_digest


def test_an_adapter_that_changes_the_matrix_is_heard(tmp_path):
    head, states = near_ties(np.random.default_rng(0), 0.5)
    pair, up = Pair(tmp_path, head, states, threads=1), np.zeros((len(head), 1), np.float32)
    loser = (head[:VOCAB] @ states[0]).argmin()
    up[loser] = 10
    adapter = pair.screened.make_adapter({HEAD: Change(states[:1].astype(np.float32), up)})
    (chunk,) = step_of([0], GREEDY).chunks
    assert pair.screened.run(Step([replace(chunk, adapter=Adapter("", adapter))]))[0].token == loser


def test_what_has_been_copied_is_no_longer_promised(tmp_path):
    pair = Pair(tmp_path, *near_ties(np.random.default_rng(0), 0.5), threads=1, num_wakes=1)
    pair.draw(step_of([0], GREEDY))
    to_come = pair.screened.promised_bytes() - pair.plain.promised_bytes()
    assert 0.9 * pair.screened.screen_bytes < to_come < pair.screened.screen_bytes
    for _ in range(NUM_WAKES):
        pair.wake()
    assert pair.screened.promised_bytes() == pair.plain.promised_bytes()


def test_a_screen_that_lets_everything_through_is_seldom_tried(tmp_path):
    pair = Pair(tmp_path, np.ones((VOCAB, WIDTH)), np.ones((1, WIDTH)), threads=1)
    assert 1 <= sum(pair.is_screened(step_of([0], GREEDY)) for _ in range(200)) <= 10
