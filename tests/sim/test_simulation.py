from collections import Counter
from dataclasses import replace

import pytest

from tests.kernels.programs import load, random_program
from tests.sim.bugs import BUGS, POOLING_BUGS
from tests.sim.simulator import simulate

RARE_THINGS = (
    "preemptions",
    "evictions",
    "forks",
    "prefix_cache_hits",
    "drafts accepted",
    "drafts rejected",
    "constrained",
    "slow masks",
    "ended by stop",
    "ended by length",
    "ended by error",
    "ended by abort",
    "steps out of memory",
    "failed outside the model",
    "corrupted_requests",
)
RARE_TURNS = ("prompts overtaken", "wide calls paced")
RARE_WITH_ADAPTERS = ("adapters mixed", "hits under an adapter")
RARE_IN_GROUPS = (
    "hits past a window",
    "hits on a snapshot",
    "states saved for drafts",
    "states kept after a failure",
)
RARE_ABORTS = (
    "abort while queued",
    "abort in prefill",
    "abort while decoding",
    "abort while preempted",
    "abort with a choice finished",
    "abort of namesakes",
    "abort beside a namesake",
)

# Tried first, to save time on the bugs that few seeds catch. One that is out of date does no harm.
LUCKY_SEEDS = {
    "run_a_preempted_choice_without_its_adapter": [31],
    "restart_the_grammar_after_preemption": [52],
    "stop_at_a_prompt_that_does_not_fit": [40],
    "never_let_a_short_prompt_pass": [189],
    "pace_narrow_calls_too": [174],
    "cache_the_blocks_of_a_chunk_that_never_ran": [26],
    "count_on_the_copies_of_a_failed_step": [126],
    "keep_the_state_of_a_rejected_draft": [36],
    "cache_a_snapshot_that_was_never_taken": [132],
}


def test_the_promises_hold_and_the_rare_things_happen():
    marks = sum(map(simulate, range(300)), Counter())
    rare = RARE_THINGS + RARE_TURNS + RARE_WITH_ADAPTERS + RARE_IN_GROUPS + RARE_ABORTS
    assert [name for name in rare if marks[name] < 3] == []


def test_the_promises_hold_on_the_real_kernels(tiny_loaded):
    marks = sum((simulate(seed, tiny_loaded.runner) for seed in range(16)), Counter())
    assert [name for name in RARE_THINGS if not marks[name]] == []


def test_the_promises_hold_on_real_windows(tmp_path):
    program = random_program(tmp_path, 3)
    narrowed = [replace(op, window=5) if getattr(op, "window", 0) else op for op in program.ops]
    runner = load(replace(program, ops=tuple(narrowed)), threads=1)
    marks = sum((simulate(seed, runner) for seed in range(40, 56)), Counter())
    assert marks["hits past a window"] and marks["preemptions"] and marks["forks"]


def test_the_promises_hold_for_pooling_requests():
    marks = sum((simulate(seed, pooling=True) for seed in range(80)), Counter())
    rare = (
        *("texts packed", "calls in turn", "prefix_cache_hits", "steps out of memory"),
        *("corrupted_requests", "abort while queued", "abort in prefill", "ended by stop"),
    )
    assert [name for name in rare if marks[name] < 3] == []


@pytest.mark.parametrize("bug", BUGS | POOLING_BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    owner, name, faulty, symptom = (BUGS | POOLING_BUGS)[bug]
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(AssertionError, match=symptom) as caught:
        for seed in [*LUCKY_SEEDS.get(bug, ()), *range(300)]:
            simulate(seed, pooling=bug in POOLING_BUGS)
    assert f"--first {seed} " in caught.value.__notes__[0]
