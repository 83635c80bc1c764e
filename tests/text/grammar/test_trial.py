import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tokenmill.exceptions import QueueFullError
from tokenmill.text.grammar import trial, trial_child
from tokenmill.utils.cancellation import Cancelled, cancelled_by

GRAMMAR = f'start: "{"a" * trial.TRIAL_FROM_BYTES}"'


@pytest.fixture
def children(monkeypatch):
    """The children started so far. Each is given to the next of `children.mishaps`, if any."""

    class Children(list):
        mishaps = ()

    started, start = Children(), subprocess.Popen

    def recording_start(*args, **options):
        started.append(start(*args, **options))
        if len(started) <= len(started.mishaps):
            started.mishaps[len(started) - 1](started[-1])
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", recording_start)
    return started


def sending(number):
    return lambda child: child.send_signal(number)


def test_a_mishap_is_tried_again_and_never_remembered(children):
    children.mishaps = [sending(signal.SIGKILL), sending(signal.SIGTERM)] * 2
    trials = trial.Trials()
    with pytest.raises(QueueFullError, match="Try again"):
        trials.fault_of(GRAMMAR)
    assert trials.fault_of(GRAMMAR) is None
    assert trials.fault_of(GRAMMAR) is None
    assert [child.returncode for child in children] == [-9, -15, -9, -15, 0]


def test_a_child_that_hangs_is_replaced(children, monkeypatch):
    monkeypatch.setattr(trial, "_MAX_POLLS", 1)
    children.mishaps = [sending(signal.SIGSTOP)] * 3
    with pytest.raises(QueueFullError):
        trial.Trials().fault_of(GRAMMAR)
    assert [child.returncode for child in children] == [-9] * 3


def test_the_child_has_its_own_group_and_ends_when_its_caller_has_left(children):
    left, groups = threading.Event(), []
    children.mishaps = [lambda child: (groups.append(os.getpgid(child.pid)), left.set())]
    with cancelled_by(left), pytest.raises(Cancelled):
        trial.Trials().fault_of(GRAMMAR)
    assert children[0].returncode == -signal.SIGKILL
    assert groups != [os.getpgrp()]


def test_one_grammar_more_than_is_remembered_costs_little(monkeypatch):
    runs = []
    monkeypatch.setattr(trial, "_NUM_VERDICTS", 100)
    monkeypatch.setattr(trial, "_verdict", runs.append)
    trials = trial.Trials()
    for turn in range(10 * 101):
        trials.fault_of(f"{GRAMMAR} // {turn % 101}")
    assert 101 < len(runs) < 200


@pytest.mark.parametrize(
    "rule",
    [
        '%json {"type": "integer", "multipleOf": MODULUS}',
        '%json {"type": "integer", "multiple\\u004ff": MODULUS}',
        '<[70]> <|end|> %json {"type": "integer", "multipleOf": MODULUS}',
    ],
)
def test_a_short_grammar_whose_lexer_is_huge_is_refused(rule, monkeypatch, tmp_path):
    script = Path(trial_child.__file__).read_text()
    (tmp_path / "child.py").write_text(script.replace("MAX_CPU_SECONDS = 5", "MAX_CPU_SECONDS = 1"))
    monkeypatch.setattr(trial_child, "__file__", str(tmp_path / "child.py"))
    trials = trial.Trials(100, {2: "<|end|>"})
    assert "compiling it takes" in trials.fault_of(f"start: {rule}".replace("MODULUS", "70000001"))
    assert trials.fault_of(f"start: {rule}".replace("MODULUS", "60")) is None
