"""A real runner whose steps a test can hold, script or break."""

import threading
from dataclasses import replace

PATIENCE_SECONDS = 30


class SteeredRunner:
    """`limits` replace attributes of the runner, such as `num_blocks` or `max_rows`."""

    def __init__(self, runner, **limits):
        vars(self).update(limits)
        self.num_steps = 0
        self.failure = None  # Raised by the next step.
        self.script = None  # From a draw's seed to the choice's tokens, its last one included.
        self._runner = runner
        self._changed = threading.Condition()
        self._num_permits = None  # None lets every step through.
        self._is_waiting = False

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def hold(self):
        """Makes each step from now on wait for a permit."""
        self._permit(0)

    def release(self):
        self._permit(None)

    def wait_for_step(self):
        """Returns once the engine is inside a step that waits."""
        with self._changed:
            arrived = self._changed.wait_for(
                lambda: self._is_waiting and not self._num_permits, PATIENCE_SECONDS
            )
        assert arrived, "The engine began no step."

    def allow(self, num_steps=1):
        self.wait_for_step()
        self._permit(num_steps)

    def advance(self, num_steps=1):
        """Lets that many steps through, and waits for the next to begin."""
        self.allow(num_steps)
        self.wait_for_step()

    def run(self, step):
        with self._changed:
            self._is_waiting = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._num_permits != 0)
            self._is_waiting = False
            if self._num_permits:
                self._num_permits -= 1
            self.num_steps += 1
        if self.failure is not None:
            raise self.failure
        return self._runner.run(step) if self.script is None else self._run_script(step)

    def _permit(self, count):
        with self._changed:
            self._num_permits = count
            self._changed.notify_all()

    def _run_script(self, step):
        """Has the runner score the script's tokens where it would have drawn its own."""
        chunks = [
            replace(chunk, draws=[self._dictated(chunk, draw) for draw in chunk.draws])
            for chunk in step.chunks
        ]
        tokens = [draw.given for chunk in chunks for draw in chunk.draws]
        scores = self._runner.run(replace(step, chunks=chunks))
        return [score._replace(token=token) for score, token in zip(scores, tokens, strict=True)]

    def _dictated(self, chunk, draw):
        if draw.given is not None:
            return draw
        tokens = self.script(draw.seed)
        index = draw.position + 1 - chunk.num_prompt_tokens
        return replace(draw, given=tokens[min(index, len(tokens) - 1)])
