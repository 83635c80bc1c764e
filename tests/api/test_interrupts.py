"""Ctrl-C at any line, and use after a fork."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

import tokenmill
from tests.api.helpers import Wrapped, answer, generate_one, greedy, random_ids
from tests.sim.fakes import VOCAB_SIZE, FakeRunner
from tests.support.steered_runner import SteeredRunner
from tokenmill import SamplingParams
from tokenmill.engine.records import Ledger
from tokenmill.exceptions import EngineDeadError

SOURCE = str(Path(tokenmill.__file__).parent)


def interrupted(action, should_raise):
    """Runs `action`, with Ctrl-C before the first of our lines for which `should_raise` is true."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and should_raise((frame.f_code, frame.f_lineno)):
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_ctrl_c_at_any_line_leaves_the_llm_usable_and_empty(make_llm):
    stem = [token % VOCAB_SIZE for token in random_ids(9)]
    params = SamplingParams(n=2, seed=3, max_tokens=9, logprobs=0, ignore_eos=True)

    def batch():
        outputs = llm.generate([stem, [*stem, 5]], params, use_tqdm=False)
        return [answer(output) for output in outputs]

    llm = make_llm(FakeRunner(num_blocks=10))
    expected = batch()
    assert llm.llm_engine.stats().counters.preemptions > 0
    seen = set()

    def at_a_new_line(line):
        return line not in seen and not seen.add(line)

    llm.reset_prefix_cache()
    while interrupted(batch, at_a_new_line):
        assert llm.ledger() == Ledger()
        assert batch() == expected
        llm.reset_prefix_cache()
    assert len(seen) > 400


def test_a_second_ctrl_c_during_the_clean_up_is_survived(make_llm, tiny_loaded):
    class Interrupting(Wrapped):
        def run(self, step):
            raise KeyboardInterrupt

    expected = answer(generate_one(make_llm(), random_ids(40), greedy(logprobs=1)))
    generate_one(make_llm(), random_ids(60, seed=1), greedy())  # Overwrites those blocks.
    llm = make_llm(runner := Interrupting(tiny_loaded.runner))
    interrupted(
        lambda: generate_one(llm, random_ids(40), greedy()), lambda line: line[0].co_name == "clear"
    )
    assert llm.ledger() != Ledger()
    runner.run = tiny_loaded.runner.run
    assert answer(generate_one(llm, random_ids(40), greedy(logprobs=1))) == expected


def test_a_real_signal_stops_a_long_batch(llm):
    expected = answer(generate_one(llm, "After", greedy(logprobs=1)))
    steps = threading.Semaphore(0)

    class Observer:
        def on_step(self, record):
            steps.release()

        def on_finish(self, record):
            pass

    def press_ctrl_c():
        steps.acquire()
        os.kill(os.getpid(), signal.SIGINT)

    llm.llm_engine.add_observer(Observer())
    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["Long"] * 64, SamplingParams(max_tokens=None, ignore_eos=True))
    assert llm.ledger() == Ledger()
    assert answer(generate_one(llm, "After", greedy(logprobs=1))) == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("is_busy", [False, True])
def test_use_after_a_fork_is_an_error_and_not_a_hang(make_llm, tiny_loaded, is_busy):
    llm = make_llm(runner := SteeredRunner(tiny_loaded.runner))
    expected = answer(generate_one(llm, "Hi", greedy()))
    other = threading.Thread(target=generate_one, args=(llm, "Hi", greedy()))
    if is_busy:
        runner.hold()
        other.start()
        runner.wait_for_step()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            for call in (
                lambda: generate_one(llm, "Hi", greedy()),
                lambda: llm.chat([{"role": "user", "content": "Hi"}]),
                lambda: llm.enqueue("Hi"),
                llm.wait_for_completion,
                llm.reset_prefix_cache,
            ):
                with pytest.raises(EngineDeadError, match="forked"):
                    call()
            status = 0
        finally:
            os._exit(status)
    runner.release()
    assert os.waitpid(child, 0)[1] == 0
    assert answer(generate_one(llm, "Hi", greedy())) == expected
