"""A runner that runs out of memory, and whose logits overflow."""

from tests.sim.fakes import FakeNeighbors
from tokenmill.engine.step import NOT_FINITE, Step


class FaultyRunner:
    """A runner with the scenario's pool and step size. `blamed` has the requests that may fail."""

    def __init__(self, runner, scenario, rng, marks):
        self.vocab_size, self.block_size = runner.vocab_size, runner.block_size
        self.num_blocks = min(scenario.num_blocks, runner.num_blocks)
        self.max_rows = min(scenario.max_rows, runner.max_rows)
        self.free_rows, self.neighbors = scenario.free_rows, FakeNeighbors()  # On the fake clock.
        self.cache_groups, self.view = runner.cache_groups, runner.view
        self.disk = None
        self.has_lost_restores = False  # In the latest step.
        if hasattr(runner, "clock"):
            self.clock = runner.clock
        self.blamed = set()
        self.bad_blocks = set()  # Those that the latest step should have written, and did not.
        self._runner, self._scenario, self._rng, self._marks = runner, scenario, rng, marks
        self._too_large = set()  # Requests that make every step fail from now on.

    def begin_step(self, running, on_plan):
        self._running, self._on_plan = running, on_plan
        self.bad_blocks.clear()
        self.has_lost_restores = False

    def lose_restores(self, blocks):
        self.bad_blocks.update(blocks)
        self.has_lost_restores = True

    def run_out_of_memory_in_restores(self, blocks):
        self.lose_restores(blocks)
        self._on_plan = None  # What runs next is a repeat.
        self._marks["restores out of memory"] += 1
        raise MemoryError("planted")

    def lose_memory(self):
        if hasattr(self._runner, "lose_memory"):
            self._runner.lose_memory()

    def forget(self):
        self._running = self._on_plan = None
        self.blamed.clear()
        self._too_large.clear()

    def run(self, step):
        if not step.chunks:
            return self._copy(step)
        by_table = {id(each.lease.tables): each for each in self._running}
        sequences = [by_table[id(chunk.tables)] for chunk in step.chunks]
        on_plan, self._on_plan = self._on_plan, None
        if on_plan is not None:  # Else the engine is repeating a part of the step.
            on_plan(dict(zip(sequences, step.chunks, strict=True)))
            if self._rng.random() < self._scenario.no_memory_chance * (1 + 9 * bool(step.copies)):
                if self._rng.random() < 0.5:  # Else the fault is nobody's, and passes.
                    self._too_large.add(self._rng.choice(sequences).request)
                    self.blamed |= self._too_large
                self._run_out_of_memory(step)
        if self._too_large and any(each.request in self._too_large for each in sequences):
            self._run_out_of_memory(step)
        if self.disk:
            self.disk.run_writer()
        results = self._runner.run(step)
        if self.bad_blocks:
            self.bad_blocks.difference_update(*map(self.written_by, step.chunks))
        if on_plan is not None and self._rng.random() < self._scenario.overflow_chance:
            self._overflow(step, sequences, results)
        return results

    def written_by(self, chunk):
        first, end = chunk.start // self.block_size, -(-chunk.end // self.block_size)
        written = [block for _, table in chunk.saves for block in table]
        for group, table in zip(self.cache_groups, chunk.tables, strict=True):
            written += table if group.state_blocks else table[first:end]
        return written

    def _copy(self, step):
        self._marks["copies before restores"] += bool(step.copies)
        if self._rng.random() < 5 * self._scenario.no_memory_chance:
            self._runner.run(Step([], step.copies[: self._rng.randint(0, len(step.copies))]))
            self.run_out_of_memory_in_restores(())
        return self._runner.run(step)

    def _run_out_of_memory(self, step):
        """Some of the step may have been done by then."""
        if num_done := self._rng.randint(0, len(step.chunks)):
            self._runner.run(Step(step.chunks[:num_done], step.copies))
        self.bad_blocks.update(*map(self.written_by, step.chunks))
        self._marks["steps out of memory"] += 1
        raise MemoryError("planted")

    def _overflow(self, step, sequences, results):
        index = self._rng.randrange(len(step.chunks))
        chunk = step.chunks[index]
        if chunk.draws:
            self.blamed.add(sequences[index].request)
        first = sum(len(earlier.draws) for earlier in step.chunks[:index])
        for each in range(first, first + len(chunk.draws)):
            results[each] = results[each]._replace(token=NOT_FINITE)
