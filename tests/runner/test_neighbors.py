"""What each model knows of the others' steps."""

from tokenmill.runner import neighbors
from tokenmill.runner.neighbors import NativeNeighbors


def test_a_model_counts_as_busy_in_a_step_and_just_after_it(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(neighbors, "time", type("Time", (), {"monotonic": lambda: now}))
    mine, other = (NativeNeighbors(lambda: [mine, other]) for _ in range(2))
    assert mine.steps_of_others() == []
    other.step_asked()
    now += 3
    assert (mine.steps_of_others(), other.steps_of_others()) == ([0], [])
    other.step_ended(waited_seconds=1)
    assert mine.steps_of_others() == [2]
    now += 1
    assert mine.steps_of_others() == []
