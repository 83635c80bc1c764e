"""What a seed stands for: a configuration, requests, and the faults that befall them."""

import functools
import math
import random
from dataclasses import dataclass, replace

from tests.sim.disk import DiskFaults
from tests.sim.fakes import EOS, SECOND_EOS, VOCAB_SIZE, Allowance, FakeDetokenizer, FakeMatcher
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.request import Bans, PreparedRequest, Prompt
from tokenmill.engine.step import GroupShape, Sampling

# The share of the seeds in which requests may have each feature.
_FEATURES = {
    **dict.fromkeys(("n", "priority", "salt", "scoring", "grammar", "bans", "stops"), 0.7),
    "interval": 0.7,
    "calls": 0.4,
    "memory": 0.25,
    "wide": 0.12,
}


@dataclass(frozen=True)
class DraftShape:
    cache_groups: tuple[GroupShape, ...]
    num_blocks: int
    no_memory_chance: float


@dataclass
class Scenario:
    config: EngineConfig
    block_size: int
    cache_groups: tuple[GroupShape, ...]
    num_blocks: int
    max_rows: int
    free_rows: int
    row_seconds: float
    calls: list[list[tuple[PreparedRequest, Allowance]]]  # In order of arrival.
    arrival_chance: float  # Each of these is per step.
    abort_chance: float
    reset_chance: float
    no_memory_chance: float
    overflow_chance: float
    restart_chance: float = 0.0
    disk: DiskFaults | None = None
    draft: DraftShape | None = None
    head: bool = False
    earlier_prompts: tuple[list[int], ...] = ()  # An earlier engine has left them on the disk.


def make_scenario(seed, real_runner=None, make_adapter=None):
    """Each kind of fault is off altogether for some seeds, so that it cannot hide the others."""
    rng = random.Random(seed)
    block_size = real_runner.block_size if real_runner else rng.choice([1, 2, 4, 4, 16])
    stems = [_tokens(rng, rng.randint(1, 3 * block_size + 12)) for _ in range(rng.randint(1, 3))]
    labels = [f"label-{index}" for index in range(rng.choice([1, 3, 100]))]
    features = {name for name, chance in _FEATURES.items() if rng.random() < chance}
    calls, longest = [], 0
    for _ in range(rng.randint(2, 14)):
        if not (calls and "calls" in features and rng.random() < 0.6):
            calls.append([])
        runs_out = "memory" in features and rng.random() < 0.3
        memory = Allowance(rng.randint(0, rng.choice([3, 40])) if runs_out else math.inf)
        prepared = _request(rng, stems, labels, features, memory)
        calls[-1].append((prepared, memory))
        longest = max(longest, len(prepared.prompt) + prepared.max_tokens)
    if make_adapter:
        _give_adapters(random.Random(f"adapters {seed}"), calls, make_adapter)
    _mark_preambles(random.Random(f"preambles {seed}"), calls)
    is_wide = "wide" in features
    groups = real_runner.cache_groups if real_runner else _cache_groups(rng, block_size)
    max_rows = rng.choice([32, 256] if is_wide else [1, 3, 7, 32, 32, 256])
    least_blocks = sum(group.most_blocks(longest, block_size, max_rows) for group in groups)
    scenario = Scenario(
        config=EngineConfig(
            max_num_seqs=rng.choice([20, 32, 64] if is_wide else [1, 2, 4, 8, 64, 64]),
            enable_prefix_caching=rng.random() < 0.8,
            max_draft_tokens=rng.choice([0, 2, 15]),
            min_draft_match=rng.choice([1, 2, 3]),
            seed=seed,
        ),
        block_size=block_size,
        cache_groups=groups,
        num_blocks=round(least_blocks * rng.choice([1, 1, 1.3, 2, 12]) * (1 + 3 * is_wide)),
        max_rows=max_rows,
        free_rows=rng.choice([1, 6, 24]),
        row_seconds=rng.choice([0.0001, 0.01, 1.0]),
        calls=calls,
        arrival_chance=rng.choice([0.05, 0.4, 1.0]),
        abort_chance=rng.choice([0, 0.02, 0.15]),
        reset_chance=rng.choice([0, 0, 0.05]),
        no_memory_chance=rng.choice([0, 0, 0.05]),
        overflow_chance=rng.choice([0, 0, 0.05]),
        restart_chance=rng.choice([0, 0, 0.02]),
        disk=_disk_faults(rng) if rng.random() < 0.4 else None,
    )
    return _perhaps_with_a_draft_model(rng, scenario, longest)


def make_disk_scenario(seed, real_runner=None, make_adapter=None):
    """Short requests with few prefixes crowd a small pool, so most steps move blocks."""
    rng = random.Random(f"disk {seed}")
    block_size = real_runner.block_size if real_runner else rng.choice([2, 2, 3])
    stems = [_tokens(rng, rng.randint(block_size, 3 * block_size)) for _ in range(3)]
    features = {name for name in _FEATURES if rng.random() < 0.15} - {"wide"}
    calls, longest = [], 0
    for _ in range(rng.randint(4, 6)):
        if not (calls and "calls" in features and rng.random() < 0.4):
            calls.append([])
        memory = Allowance(rng.randint(0, 9) if "memory" in features else math.inf)
        prepared = _request(rng, stems, ["label-0"], features, memory)
        prepared = replace(
            prepared,
            prompt=Prompt(rng.choice(stems) + _tokens(rng, rng.choice([1, 1, 2, block_size + 1]))),
            max_tokens=min(prepared.max_tokens, rng.choice([1, 2, 2, 4])),
            n=rng.choice([1, 1, 2, 3]),
            priority=rng.choice([0, 0, -1]),
        )
        calls[-1].append((prepared, memory))
        longest = max(longest, len(prepared.prompt) + prepared.max_tokens)
    if make_adapter and rng.random() < 0.4:
        _give_adapters(rng, calls, make_adapter)
    _mark_preambles(random.Random(f"preambles {seed}"), calls)
    groups = real_runner.cache_groups if real_runner else _cache_groups(rng, block_size)
    max_rows = rng.choice([2 * block_size, 64, 64])
    least_blocks = sum(group.most_blocks(longest, block_size, max_rows) for group in groups)
    scenario = Scenario(
        config=EngineConfig(
            max_num_seqs=rng.choice([3, 64, 64]),
            max_draft_tokens=rng.choice([0, 0, 2]),
            min_draft_match=1,
            seed=seed,
        ),
        block_size=block_size,
        cache_groups=groups,
        num_blocks=round(least_blocks * rng.choice([1, 1.3, 1.6, 2])),
        max_rows=max_rows,
        free_rows=8,
        row_seconds=0.0001,
        calls=calls,
        arrival_chance=rng.choice([0.5, 0.7]),
        abort_chance=rng.choice([0, 0, 0.1]),
        reset_chance=rng.choice([0, 0, 0, 0.05]),
        no_memory_chance=rng.choice([0, 0, 0, 0.05]),
        overflow_chance=rng.choice([0, 0, 0, 0.05]),
        restart_chance=rng.choice([0, 0, 0.1]),
        disk=_disk_faults(rng),
        earlier_prompts=tuple(stem for stem in stems[1:] if len(stem) < longest),
    )
    return _perhaps_with_a_draft_model(rng, scenario, longest)


def with_grammars(scenario, seed):
    """Most requests are constrained, and a step has room for their drafts."""
    rng = random.Random(f"grammars {seed}")
    for call in scenario.calls:
        for index, (prepared, memory) in enumerate(call):
            if rng.random() < 0.8:
                failures = rng.choices([None, None, None, 3, 7], k=2)
                seconds = rng.choice([0, 0, 0, 0.005, 0.02])
                matcher = FakeMatcher(rng.randint(0, 40), *failures, seconds, memory)
                ends = {"eos_ids": frozenset([EOS]), "repeats_eos": rng.random() < 0.2}
                call[index] = replace(prepared, matcher=matcher, **ends), memory
    config = replace(scenario.config, max_draft_tokens=rng.choice([2, 15]))
    return replace(scenario, config=config, free_rows=rng.choice([5, 16]))


def _disk_faults(rng):
    return DiskFaults(
        speed=rng.choice([1, 40, 40]),
        loss_chance=rng.choice([0, 0, 0.2]),
        damage_chance=rng.choice([0, 0, 0.15]),
        no_memory_chance=rng.choice([0, 0, 0, 0.2]),
    )


def _mark_preambles(rng, calls):
    for call in calls:
        for index, (prepared, memory) in enumerate(call):
            ends = sorted(rng.choices(range(len(prepared.prompt)), k=rng.choice([0, 1, 2])))
            call[index] = replace(prepared, preamble_ends=tuple(ends)), memory


def _perhaps_with_a_draft_model(rng, scenario, longest):
    if not scenario.config.max_draft_tokens or rng.random() < 0.6:
        return scenario
    window = GroupShape(rng.randint(2, 2 * scenario.block_size + 6))
    groups = rng.choice([(GroupShape(),), (GroupShape(), window), (window,)])
    num_blocks = len(groups) * -(-longest // scenario.block_size) * rng.choice([1, 3])
    if (own := random.Random(f"drafter {scenario.config.seed}")).random() < 0.5:
        state = GroupShape(state_blocks=own.randint(1, 3))
        groups = (*groups[: own.choice([0, 1, 1, 2])], state)
        num_blocks += state.state_blocks * own.choice([2, 3, 12])
    return replace(scenario, draft=DraftShape(groups, num_blocks, rng.choice([0, 0.1])))


def _give_adapters(rng, calls, make_adapter):
    """Two are equal in content."""
    if rng.random() < 0.3:
        adapters = [None, *map(make_adapter, (1, 1, 2))]
        for call in calls:
            for index, (prepared, memory) in enumerate(call):
                call[index] = replace(prepared, adapter=rng.choice(adapters)), memory


def _cache_groups(rng, block_size):
    full, state = GroupShape(), GroupShape(state_blocks=rng.randint(1, 3))
    window, other = (GroupShape(rng.randint(2, 2 * block_size + 6)) for _ in range(2))
    windowed = [(window,), (full, window), (full, window, other)]
    return rng.choice([*[(full,)] * 6, *windowed, *[(full, state)] * 3, (window, state)])


def _tokens(rng, count):
    return rng.choices(range(2, rng.choice([4, 8, VOCAB_SIZE])), k=count)


def _request(rng, stems, labels, features, memory):
    def sometimes(feature, chance=0.35):
        return feature in features and rng.random() < chance

    stem = rng.choice(stems)
    prompt = stem[: rng.choice([len(stem), rng.randint(1, len(stem))])]
    prompt += _tokens(rng, rng.choice([0, 0, 3, 20]))
    if rng.random() < 0.15:  # The same later blocks after another first one.
        prompt[0] = 2 + prompt[0] % (VOCAB_SIZE - 2)
    n = rng.choice([2, 3, 9]) if sometimes("n") else 1
    max_tokens = rng.choice([1, 2, 9, 9, 25, 50])
    if sometimes("wide", 0.2):
        n, max_tokens = 24, rng.choice([1, 6])
    scored = sometimes("scoring")
    ends = sometimes("stops", 0.6)
    matcher = None
    if sometimes("grammar", 0.25):
        failures = rng.choices([None, None, None, 0, 5], k=2)
        seconds = rng.choice([0, 0, 0.02, 0.5])
        matcher = FakeMatcher(rng.randint(0, 20), *failures, seconds, memory)
    return PreparedRequest(
        label=rng.choice(labels),
        prompt=Prompt(prompt),
        max_tokens=0 if scored and rng.random() < 0.3 else max_tokens,
        n=n,
        priority=rng.randint(-1, 1) if "priority" in features else 0,
        sampling=Sampling(
            temperature=1.0 if n > 1 else rng.choice([0.0, 0.0, 1.0]),
            frequency_penalty=rng.choice([0.0, 0.0, 0.1]),
            allowed_token_ids=range(VOCAB_SIZE),  # Keeps a real model to the same tokens.
            num_logprobs=0,
        ),
        seed=rng.choice([None, 0, 7, 2**64 - 1]),
        prompt_scoring=Sampling(num_logprobs=0) if scored else None,
        cache_salt=rng.choice(["a", "b"]) if sometimes("salt") else None,
        reads_cache=not sometimes("scoring", 0.2),
        min_tokens=rng.randint(0, 12),
        bans=_bans(rng) if sometimes("bans") else None,
        eos_ids=frozenset([EOS, SECOND_EOS] if ends or matcher else []),
        main_eos_id=EOS,
        stop_ids=frozenset(_tokens(rng, 1) if ends and rng.random() < 0.3 else []),
        make_detokenizer=functools.partial(FakeDetokenizer, "cd" if ends else None, memory),
        matcher=matcher,
        update_interval=rng.choice([None, 3]) if sometimes("interval") else 1,
    )


def _bans(rng):
    first, second, last = _tokens(rng, 3)
    return Bans(tuple(_tokens(rng, 1)), (EOS, SECOND_EOS), {second: [([first, second], last)]})
