"""The output matrix's screen takes only memory that is left over."""

import contextlib
from dataclasses import replace

import pytest

from tests.support.tiny_model import SMALLEST_CONFIG, write_llama
from tests.support.tiny_whisper import write_whisper
from tokenmill.config import EngineArgs
from tokenmill.loading import budget
from tokenmill.loading.allotment import allot, allot_together
from tokenmill.loading.fit import screen_bytes
from tokenmill.loading.load import load
from tokenmill.loading.plan import plan, plan_together


@pytest.fixture
def args(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SCREEN", "1")
    folder = write_llama(tmp_path, SMALLEST_CONFIG)
    return EngineArgs(
        str(folder),
        max_model_len=64,
        threads=1,
        gpu_memory_utilization=1.0,
        dtype="float32",
        skip_tokenizer_init=True,
    )


def needs_of(args):
    """Of a model without its screen, and of that."""
    planned = plan(args)
    need = planned.memory_need()
    whole = budget.WORKING_BYTES + need.weights + need.wanted_cache
    return whole, screen_bytes(planned.program, planned.options)


def set_memory(monkeypatch, num_bytes):
    monkeypatch.setattr(budget, "memory_budget", lambda *_: budget.MemoryBudget(num_bytes))


def test_it_costs_no_cache_and_leaves_the_fingerprint(args, monkeypatch):
    whole, extra = needs_of(args)
    seen = []
    for spare in extra - 1, extra:
        set_memory(monkeypatch, whole + spare)
        with contextlib.closing(load(plan(args))) as model:
            seen.append((model.runner.screen_bytes, model.info))
    assert [size for size, _ in seen] == [0, extra] and extra > 0
    assert seen[0][1] == seen[1][1]


def test_it_leaves_room_for_a_draft_model(tiny_folder, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SCREEN", "1")
    folder = str(tiny_folder)
    args = EngineArgs(folder, max_model_len=64, threads=1, gpu_memory_utilization=1.0)
    whole, extra = needs_of(args)
    planned = plan(replace(args, speculative_config={"model": folder}))
    draft = planned.draft.memory_need()
    for spare, expected in (extra - 1, 0), (extra, extra):
        set_memory(monkeypatch, whole + draft.weights + draft.context_cache + spare)
        with contextlib.closing(load(planned)) as model:
            assert model.runner.screen_bytes == expected


def test_whisper_sets_nothing_aside_for_one(args, tmp_path_factory):
    whisper = EngineArgs(str(write_whisper(tmp_path_factory.mktemp("whisper"))), threads=1)
    assert needs_of(whisper)[1] == 0
    assert [it.options.may_screen for it in plan_together([args, whisper])] == [True, False]


def test_models_that_load_together_leave_room_for_all_screens(args, monkeypatch):
    whole, extra = needs_of(args)
    for spare, expected in (2 * extra - 1, False), (2 * extra, True):
        set_memory(monkeypatch, 2 * whole + spare)
        assert [it.options.may_screen for it in plan_together([args, args])] == [expected] * 2


@pytest.mark.parametrize(
    "take", [allot, lambda it, room: allot_together([it], room, leaves_half=False)[0]]
)
def test_on_a_shelf_it_is_counted(args, monkeypatch, take):
    planned, (_, extra), kept = plan(args), needs_of(args), set()
    least = allot(planned, 2**30).num_bytes - extra - planned.memory_need().wanted_cache
    least += planned.memory_need().least_cache
    for room in least, least + extra // 2, 2**30:
        monkeypatch.setenv("TOKENMILL_SCREEN", "0")
        plain = take(planned, room)
        monkeypatch.setenv("TOKENMILL_SCREEN", "1")
        share = take(planned, room)
        assert share.context == plain.context and share.num_bytes <= room
        assert share.num_bytes == plain.num_bytes + extra * share.plan.options.may_screen
        kept.add(share.plan.options.may_screen)
    assert kept == {True, False}
