"""What windows and recurrent states hold and find again. The simulator checks their answers."""

import pytest

from tests.engine.helpers import prepared, tokens
from tests.sim.answers import answer_alone, drain, make_engine, run_until, submit, submit_call
from tests.sim.fakes import FakeRunner
from tokenmill.engine.step import WINDOWED_CHUNK_ROWS, GroupShape

SIZE = 16
FULL, WINDOW, STATE = GroupShape(), GroupShape(window=64), GroupShape(state_blocks=20)
KINDS = {"window": (WINDOW,), "mixed": (FULL, WINDOW, WINDOW), "state": (FULL, STATE)}
every_kind = pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)


class RecordingRunner(FakeRunner):
    def __init__(self, groups, num_blocks=3000, max_rows=128):
        super().__init__(num_blocks, SIZE, max_rows, row_seconds=1e-6, cache_groups=groups)
        self.moves = []  # The starts of the chunks that wrote their state to other blocks.

    def run(self, step):
        self.moves += [chunk.start for chunk in step.chunks if chunk.state_from]
        return super().run(step)


def ask(engine, prompt, max_tokens=1):
    request = submit(engine, prepared(prompt, max_tokens))
    drain(engine)
    return request


@every_kind
def test_a_second_turn_reads_only_what_is_new(groups):
    engine, prompt = make_engine(RecordingRunner(groups)), tokens(200)
    history = prompt + ask(engine, prompt, 150).recipient[0].token_ids
    assert ask(engine, history + tokens(30, 1)).num_cached_tokens == 336


@every_kind
@pytest.mark.parametrize("length", [192, 194, 199, 200, 207])
def test_so_does_one_that_drops_the_thought_and_its_opening(groups, length):
    engine, prompt = make_engine(RecordingRunner(groups)), tokens(length)
    ask(engine, prompt, 150)
    kept = prompt[:-4]
    assert ask(engine, kept + tokens(60, 1)).num_cached_tokens > len(kept) - SIZE - 4


def test_what_a_window_sheds_is_evicted_before_a_conversation():
    engine, prompt = make_engine(RecordingRunner((WINDOW,), num_blocks=40)), tokens(200)
    ask(engine, prompt, 150)
    ask(engine, tokens(2000, 1))
    assert engine.counters.evictions > 100
    assert ask(engine, prompt + tokens(30, 2)).num_cached_tokens == 192


@pytest.mark.parametrize("at_once", [False, True])
@every_kind
def test_requests_come_to_share_a_system_prompt(groups, at_once):
    """The first cannot know where to leave a snapshot, unless the second is waiting."""
    num_misses = 2 if STATE in groups and not at_once else 1
    engine = make_engine(RecordingRunner(groups))
    prompts = [tokens(500) + tokens(100 - seed, seed) for seed in range(1, 6)]
    if at_once:
        requests = [submit(engine, prepared(prompt)) for prompt in prompts]
        drain(engine)
    else:
        requests = [ask(engine, prompt) for prompt in prompts]
    hits = sorted(request.num_cached_tokens for request in requests)
    assert hits == [0] * num_misses + [496] * (5 - num_misses)


def test_a_long_prompt_leaves_snapshots_on_its_way():
    engine = make_engine(RecordingRunner((FULL, GroupShape(state_blocks=1))))
    ask(engine, tokens(1000))
    assert ask(engine, tokens(700) + tokens(50, 1)).num_cached_tokens == 640


@pytest.mark.parametrize("caching", [True, False])
def test_decoding_works_in_place_and_leaves_one_snapshot(caching):
    runner = RecordingRunner((FULL, STATE))
    engine = make_engine(runner, enable_prefix_caching=caching)
    ask(engine, tokens(40), 100)
    assert runner.moves == (list(range(48, 140, SIZE)) if caching else [])
    assert engine.stats().cached_blocks == caching * (139 // SIZE + 2 * STATE.state_blocks)


def test_a_preempted_sequence_resumes_from_its_latest_snapshot():
    runner = RecordingRunner((FULL, STATE))
    engine = make_engine(runner, max_num_seqs=1)
    request = submit(engine, prepared(tokens(40), 200))
    run_until(engine, lambda: len(request.recipient[0].token_ids) == 100)
    submit(engine, prepared(tokens(5, 1), priority=-1))
    drain(engine)
    assert engine.counters.preemptions == 1
    assert sum(runner.rows_per_step) == 239 + 5 + 139 % SIZE


def test_a_prompt_far_longer_than_the_pool_runs_beside_others_without_preemption():
    most = WINDOW.most_blocks(10**6, SIZE, 2048)
    runner = RecordingRunner((WINDOW,), most + 8, max_rows=2048)
    engine = make_engine(runner)
    long = submit(engine, prepared(tokens(5000), 3))
    submit_call(engine, [prepared(tokens(20, seed), 20) for seed in range(1, 9)])
    drain(engine)
    assert WINDOWED_CHUNK_ROWS <= max(runner.rows_per_step) < WINDOWED_CHUNK_ROWS + 100
    assert engine.counters.preemptions == 0
    oracle = RecordingRunner((WINDOW,), max_rows=5000)
    assert long.recipient == [answer_alone(oracle, long.prepared, long.seed, 3)]


def test_blocks_are_reported_with_every_layer_in_each():
    engine = make_engine(RecordingRunner(KINDS["mixed"], num_blocks=300))
    request = submit(engine, prepared(tokens(40), 5))
    run_until(engine, lambda: request.prompt_done)
    stats = engine.stats()
    assert (stats.held_blocks, stats.free_blocks, len(engine.block_states())) == (3, 97, 3)
