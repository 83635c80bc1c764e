"""Computes grammar masks between steps, and makes only a slow grammar wait for its own masks.

A choice with no mask sits the step out, which cannot change its answer.
"""

from collections.abc import Callable

from tokenmill.engine.choice import Choice
from tokenmill.engine.failures import Failures
from tokenmill.engine.scout import MaskFunction, Scout
from tokenmill.engine.sequence import Sequence

_CALL_SIZE = 16  # Masks in one call. A call releases the GIL once, and cannot be interrupted.
_CALL_SECONDS = 0.1
_SLOW_SECONDS = _CALL_SECONDS / _CALL_SIZE  # Hundreds of times a usual mask.


class Masker:
    def __init__(
        self, compute_masks: MaskFunction, clock: Callable[[], float], failures: Failures
    ) -> None:
        self._compute_masks = compute_masks
        self._clock = clock
        self._failures = failures
        self._rest_until = 0.0  # After slow masks, the others get as much time as those took.

    def prepare(self, running: list[Sequence]) -> float:
        """Afterwards at least one of the sequences can run. Returns the seconds that it took."""
        due = [each.choice for each in running if each.decoding and each.choice.awaits_mask]
        if not due:
            return 0.0
        started = self._clock()
        fast = [choice for choice in due if not choice.mask_was_slow]
        slow = [choice for choice in due if choice.mask_was_slow]
        for first in range(0, len(fast), _CALL_SIZE):
            if self.compute(fast[first : first + _CALL_SIZE]) > _CALL_SECONDS:
                return self._clock() - started
        if slow and (len(slow) == len(running) or self._clock() >= self._rest_until):
            self._compute_slow(slow)
        return self._clock() - started

    def compute(self, choices: list[Choice]) -> float:
        """Gives each its mask now, in one call. Returns the seconds that took."""
        started = self._clock()
        masks = self._masks(choices)
        seconds = self._clock() - started
        for choice, mask in zip(choices, masks, strict=False):  # The last may have to wait.
            choice.set_mask(mask)
        for choice in choices:
            choice.mask_was_slow = seconds > _SLOW_SECONDS * len(choices)
        return seconds

    def new_scout(self, choice: Choice) -> Scout:
        return Scout(choice, self._compute_masks, self._clock)

    def confirm(self, choice: Choice, mask: bytes) -> bool:
        """Gives the choice its next mask. True if it may go on with a draw made under `mask`."""
        if choice.mask_was_slow:  # It must wait for its turn.
            return False
        self.compute([choice])
        return choice.mask == mask

    def _compute_slow(self, choices: list[Choice]) -> None:
        """The request that has cost least goes first: it may only have shared a slow call."""
        seconds = 0.0
        for choice in sorted(choices, key=lambda each: each.request.slow_mask_seconds):
            own_seconds = self.compute([choice])
            choice.request.slow_mask_seconds += own_seconds
            seconds += own_seconds
            if seconds > _CALL_SECONDS:
                break
        self._rest_until = self._clock() + seconds

    def _masks(self, choices: list[Choice]) -> list[bytes | None]:
        """If memory runs out, each mask is tried alone, to find whose fault it was."""
        try:
            return self._compute_masks([choice.matcher for choice in choices])
        except MemoryError as cause:
            if len(choices) == 1:
                self._failures.out_of_memory(choices[0].request, cause)
                return [None]
        return [mask for choice in choices for mask in self._masks([choice])]
