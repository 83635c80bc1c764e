"""How models that are loaded together divide the memory."""

import random

import pytest

from tokenmill.exceptions import ModelLoadError
from tokenmill.loading.budget import MemoryNeed, divide_caches

LARGE, SMALL, ENCODER = MemoryNeed(0, 1, 60, 400), MemoryNeed(0, 1, 10, 50), MemoryNeed(0, 0, 0, 0)
GIVEN = MemoryNeed(0, 70, 70, 70)


@pytest.mark.parametrize(
    ("needs", "room", "expected"),
    [
        ([LARGE, SMALL, ENCODER], 1000, [400, 50, 0]),
        ([LARGE, SMALL, LARGE], 250, [100, 50, 100]),
        ([LARGE, SMALL], 80, [60, 20]),
        ([LARGE, SMALL, LARGE], 70, [30, 10, 30]),
        ([LARGE, GIVEN], 90, [20, 70]),
    ],
)
def test_contexts_come_first_and_then_equal_shares(needs, room, expected):
    assert divide_caches(needs, room) == expected


def test_the_shares_fit_waste_nothing_and_do_not_depend_on_the_order():
    rng = random.Random(0)
    for _ in range(200):
        needs = [MemoryNeed(0, *sorted(rng.choices(range(100), k=3))) for _ in range(4)]
        room = sum(need.least_cache for need in needs) + rng.randrange(250)
        shares = divide_caches(needs, room)
        assert min(room - len(needs), sum(n.wanted_cache for n in needs)) <= sum(shares) <= room
        assert all(share >= need.least_cache for share, need in zip(shares, needs, strict=True))
        assert divide_caches(needs[::-1], room) == shares[::-1]


def test_models_that_cannot_fit_are_refused_with_their_sizes():
    needs = [MemoryNeed(3 << 30, 1 << 30, 1 << 30, 1 << 30), ENCODER]
    with pytest.raises(ModelLoadError, match=r"512.0 MiB more memory.* take 3.0 GiB, 0.0 MiB"):
        divide_caches(needs, 1 << 29)
