"""A drafting head on the fake runner's blocks, which checks all that it is given."""

import random
from dataclasses import replace

from tests.sim.fakes import VOCAB_SIZE, first_seen, hidden_state
from tokenmill.engine.drafts.head import Head
from tokenmill.engine.step import NOT_FINITE, Drawn, HeadFacts


def with_head(scenario, seed):
    """A step has room for drafts, and n-grams leave most of it to the head."""
    rng = random.Random(f"head {seed}")
    drafts = {"max_draft_tokens": rng.choice([2, 15]), "min_draft_match": rng.choice([3, 64])}
    config = replace(scenario.config, **drafts)
    return replace(scenario, config=config, free_rows=rng.choice([5, 24]), draft=None, head=True)


class FakeHead:
    """With a layer, it scribbles where it would write. The model's own row must mend that."""

    def __init__(self, runner, scenario, rng, marks):
        self._runner, self._rng, self._marks = runner, rng, marks
        self._has_layer = runner.cache_groups[0].window is None and rng.random() < 0.7
        self._fault_chance = scenario.no_memory_chance
        self.engine = None
        self.head = Head(HeadFacts(8, self._has_layer, 0.001, 0.001, 0), self._run, 4096)

    def _run(self, step):
        if self._rng.random() < self._fault_chance:
            self._marks["heads out of memory"] += 1
            raise MemoryError("planted")
        running = {id(each.lease.tables): each for each in self.engine.scheduler.queue.running}
        return [self._guess(chunk, running[id(chunk.tables)]) for chunk in step.chunks]

    def _guess(self, chunk, sequence):
        known, size, pool = sequence.choice.tokens, self._runner.block_size, self._pool()
        if self._has_layer:
            self._scribble(chunk.tables[0][chunk.start // size], chunk.start % size)
            self._marks["guesses over a layer of the head's"] += 1
        else:
            assert chunk.end == sequence.num_computed, "cache: the head sees another position"
            self._marks["guesses over the model's layers"] += 1
        for group, table in zip(self._runner.cache_groups, chunk.tables, strict=True):
            if not group.state_blocks:
                seen = table[first_seen(group, chunk.start) // size : chunk.start // size + 1]
                assert all(block >= 0 and pool.holders[block] for block in seen), (
                    "cache: the head reads a block that is not held"
                )
        self._check_latest_entry(sequence)
        draft = self.engine.scheduler.drafters[-1]._followers[sequence].draft
        assert chunk.tokens[chunk.start] == [*known, *draft][-1], "the head reads a wrong token"
        expected = [*known, -len(draft)] if draft else known[:-1]
        assert chunk.hidden == hidden_state(expected), "the head starts from a wrong state"
        chunk.kept[:] = hidden_state([*known, -len(draft) - 1])
        self._marks["later guesses"] += bool(draft)
        self._marks["guesses after a fork"] += sequence.choice.index > 0
        if self._rng.random() < self._fault_chance:
            return Drawn(NOT_FINITE, 0, 0, [])
        return Drawn(self._likely_token(chunk.tokens[chunk.start :: -1]), -0.1, 1, [])

    def _check_latest_entry(self, sequence):
        prepared, size = sequence.request.prepared, self._runner.block_size
        if prepared.adapter or prepared.prompt.spans:  # They enter the hash too.
            return
        entry, position = 0, sequence.num_computed - 1
        for token in sequence.choice.tokens[: position + 1]:
            entry = hash((entry, token, 0))
        block = self._runner.view(sequence.lease.tables[0][position // size]).cast("q")
        assert block[position % size] == entry, "cache: the head reads a wrong entry"

    def _pool(self):
        return self.engine.scheduler.cache.pool

    def _scribble(self, block, offset):
        pool = self._pool()
        assert pool.holders[block] == 1 and block not in pool.digests, (
            "cache: the head writes to a block of others"
        )
        self._runner.view(block).cast("q")[offset] = -1

    def _likely_token(self, latest_first):
        if latest_first.count(latest_first[0]) > 1:
            return latest_first[latest_first.index(latest_first[0], 1) - 1]
        return self._rng.randrange(VOCAB_SIZE)
