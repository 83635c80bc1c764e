"""When drafts are made. The simulator checks that they change no answer."""

import random
import tracemalloc

from tests.sim.answers import drain, make_engine, submit
from tests.sim.fakes import FakeRunner
from tokenmill.engine.drafts.ngram import PromptLookup
from tokenmill.engine.request import PreparedRequest, Prompt
from tokenmill.engine.step import Drawn

PASSAGE = random.Random(0).sample(range(5000), 300)


class Reciter(FakeRunner):
    """Answers every prompt with `script`."""

    def __init__(self, script):
        super().__init__(num_blocks=4096, block_size=16, max_rows=512, free_rows=8)
        self._script = script

    def _draw(self, chunk, draw):
        return Drawn(self._script[draw.position + 1 - chunk.num_prompt_tokens], 0.0, 1, [])


def recite(script, num_requests=1):
    runner = Reciter(script)
    engine = make_engine(runner, max_draft_tokens=15)
    requests = [
        submit(engine, PreparedRequest("", Prompt(PASSAGE), len(script)))
        for _ in range(num_requests)
    ]
    drain(engine)
    assert all(request.recipient[0].token_ids == script for request in requests)
    return engine.counters, runner.rows_per_step


def decoys(count):
    """Three tokens of the passage at a time, and never the fourth."""
    starts = random.Random(1).sample(range(0, 290, 3), count)
    return [token for start in starts for token in (*PASSAGE[start : start + 3], 5000 + start)]


def test_quoting_the_prompt_takes_few_steps_and_only_free_rows():
    counters, rows = recite(PASSAGE)
    assert counters.steps < 300 / 5
    assert max(rows[2:]) == 8


def test_guesses_that_miss_cost_no_rows():
    counters, _ = recite(decoys(60))
    assert counters.draft_tokens == 0


def test_drafting_stops_after_misses_and_resumes_after_hits():
    quoting, _ = recite(PASSAGE[:100])
    missing, _ = recite(PASSAGE[:100] + decoys(60))
    resumed, _ = recite(PASSAGE[:100] + decoys(60) + PASSAGE[100:])
    assert missing.draft_tokens - quoting.draft_tokens < 20
    assert resumed.steps - missing.steps < 200 / 4


def test_a_quotation_is_found_after_a_long_run_of_new_text():
    counters, _ = recite([*range(6000, 6200), *PASSAGE])
    assert counters.steps < 200 + 300 / 5


def test_a_full_step_gets_no_drafts():
    counters, _ = recite(PASSAGE[:50], num_requests=8)
    assert counters.draft_tokens == 0


def test_a_few_streams_share_the_free_rows():
    counters, rows = recite(PASSAGE, num_requests=2)
    assert counters.steps < 300 / 3
    assert max(rows[2:]) == 8


def test_the_longest_match_wins_over_the_latest():
    tokens = [1, 2, 3, 4, 5, 6, 70, 0, 4, 5, 6, 80, 0, 1, 2, 3, 4, 5, 6]
    assert PromptLookup(tokens, 3).propose(1, least_chance=0) == [70]


def test_a_loop_is_continued_past_the_present():
    assert PromptLookup([7, 8, 7, 8, 7], 3).propose(5, least_chance=0) == [8, 7, 8, 7, 8]


def test_a_long_prompt_costs_a_few_bytes_a_token():
    tokens = random.Random(0).choices(range(150_000), k=100_000)
    tracemalloc.start()
    drafter = PromptLookup(tokens, 3)
    drafter.propose(4, least_chance=0)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5 * len(tokens)
