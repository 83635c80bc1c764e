from collections import Counter
from dataclasses import replace

import pytest

from tests.kernels.programs import load, random_program
from tests.sim.bugs import (
    BUGS,
    DISK_BUGS,
    GRAMMAR_BUGS,
    HEAD_BUGS,
    POOLING_BUGS,
    SPAN_BUGS,
    TOWER_BUGS,
)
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
RARE_WITH_A_DRAFT_MODEL = (
    "steps of a draft model",
    "drafts out of memory",
    "guesses on a recurrent state",
)
RARE_RESTARTS = ("interrupts", "exits", "kills")
RARE_ON_DISK = (
    "blocks restored",
    "copies before restores",
    "files damaged",
    "files lost",
    "restores out of memory",
    "writes too late",
)
RARE_WITH_SPANS = (
    "spans encoded",
    "spans kept whole",
    "hits within a span",
    "pieces beside a stream",
    "towers out of memory",
    "encodings restored",
    "abort while encoding",
    "no room for a sound",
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

# Tried first, for the bugs that few seeds catch, or that some seeds catch by another symptom.
LUCKY_SEEDS = {
    "restart_the_grammar_after_preemption": [96],
    "stop_at_a_prompt_that_does_not_fit": [451],
    "let_later_calls_keep_what_was_free": [234],
    "pace_narrow_calls_too": [174],
    "count_on_the_copies_of_a_failed_step": [98],
    "keep_the_state_of_a_rejected_draft": [36],
    "never_preempt_for_priority": [21],
    "take_a_snapshot_in_the_middle_of_a_block": [132],
    "keep_the_state_of_the_guesses": [36],
    "keep_a_drafters_snapshot_that_was_never_taken": [365],
    "restore_while_looking": [3],
    "restore_before_the_copies": [407],
    "let_the_writer_trust_the_old_tables": [495],
}


def test_the_promises_hold_and_the_rare_things_happen():
    marks = sum(map(simulate, range(300)), Counter())
    rare = RARE_THINGS + RARE_TURNS + RARE_WITH_ADAPTERS + RARE_IN_GROUPS + RARE_ABORTS
    rare += (*RARE_WITH_A_DRAFT_MODEL, *RARE_RESTARTS, "blocks restored")
    assert [name for name in rare if marks[name] < 3] == []


def test_the_promises_hold_when_the_disk_meets_every_other_feature():
    marks = sum((simulate(seed, disk=True) for seed in range(600)), Counter())
    rare = RARE_THINGS + RARE_IN_GROUPS + RARE_RESTARTS + RARE_ON_DISK
    rare += ("hits under an adapter", "steps of a draft model")
    assert [name for name in rare if marks[name] < 3] == []
    marks = sum((simulate(seed, pooling=True, disk=True) for seed in range(60)), Counter())
    assert marks["blocks restored"]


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


def test_the_promises_hold_for_pictures_and_sounds():
    marks = sum((simulate(seed, spans=True) for seed in range(150)), Counter())
    marks += sum((simulate(seed, spans=True, disk=True) for seed in range(300)), Counter())
    assert [name for name in RARE_THINGS + RARE_WITH_SPANS if marks[name] < 3] == []


def test_the_promises_hold_for_drafts_under_a_grammar(tiny_loaded):
    marks = sum((simulate(seed, grammars=True) for seed in range(80)), Counter())
    rare = ("drafts under a grammar", "guesses under a mask", "states saved for drafts")
    assert [name for name in RARE_THINGS + rare if marks[name] < 3] == []
    marks = sum((simulate(seed, tiny_loaded.runner, grammars=True) for seed in range(6)), Counter())
    assert marks["drafts under a grammar"] and marks["drafts accepted"]


@pytest.mark.parametrize("bug", GRAMMAR_BUGS)
def test_a_planted_bug_of_drafts_under_a_grammar_is_caught(monkeypatch, bug):
    owner, name, faulty, symptom = GRAMMAR_BUGS[bug]
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(80):
            simulate(seed, grammars=True)


def test_the_promises_hold_for_a_drafting_head():
    marks = sum((simulate(seed, head=True) for seed in range(80)), Counter())
    for kind in "disk", "spans", "grammars":
        marks += sum((simulate(seed, head=True, **{kind: True}) for seed in range(25)), Counter())
    rare = (
        *("guesses over a layer of the head's", "guesses over the model's layers", "later guesses"),
        *("guesses after a fork", "heads out of memory", "blocks restored", "spans encoded"),
    )
    assert [name for name in RARE_THINGS + rare if marks[name] < 3] == []


@pytest.mark.parametrize("bug", HEAD_BUGS)
def test_a_planted_bug_of_a_head_is_caught(monkeypatch, bug):
    owner, name, faulty, symptom = HEAD_BUGS[bug]
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(AssertionError, match=symptom):
        for seed in [*LUCKY_SEEDS.get(bug, ()), *range(300)]:
            simulate(seed, head=True)


def test_the_promises_hold_for_a_tower_alone():
    marks = sum((simulate(seed, pooling=True, spans=True) for seed in range(80)), Counter())
    rare = ("calls in turn", "abort while queued", "abort while encoding", "towers out of memory")
    assert [name for name in (*rare, "ended by stop") if marks[name] < 3] == []


@pytest.mark.parametrize("bug", TOWER_BUGS)
def test_a_planted_bug_of_a_tower_alone_is_caught(monkeypatch, bug):
    owner, name, faulty, symptom = TOWER_BUGS[bug]
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(80):
            simulate(seed, pooling=True, spans=True)


@pytest.mark.parametrize("bug", BUGS | POOLING_BUGS | DISK_BUGS | SPAN_BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    owner, name, faulty, symptom = (BUGS | POOLING_BUGS | DISK_BUGS | SPAN_BUGS)[bug]
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(AssertionError, match=symptom) as caught:
        for seed in [*LUCKY_SEEDS.get(bug, ()), *range(2000 if bug in DISK_BUGS else 300)]:
            simulate(
                seed, pooling=bug in POOLING_BUGS, disk=bug in DISK_BUGS, spans=bug in SPAN_BUGS
            )
    assert f"--first {seed} " in caught.value.__notes__[0]
