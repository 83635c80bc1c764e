"""Computes grammar masks between steps, and makes a costly grammar pay for its own.

A choice with no mask sits the step out, which cannot change its answer.
"""

from collections.abc import Callable
from typing import Any

from tokenmill.engine.choice import Choice
from tokenmill.engine.sequence import Sequence

MaskFunction = Callable[[list[Any]], list[bytes | None]]  # A mask per matcher; None if it failed.

_CALL_SIZE = 16  # Each call gives up the GIL, and none can be interrupted.
_CALL_SECONDS = 0.1
_DEAR_SECONDS = _CALL_SECONDS / _CALL_SIZE  # Hundreds of times a usual mask.


class Masker:
    def __init__(self, compute_masks: MaskFunction, clock: Callable[[], float]) -> None:
        self._compute_masks = compute_masks
        self._clock = clock
        self._rest_until = 0.0  # Others get as much time as the dear masks have just taken.

    def prepare(self, running: list[Sequence]) -> None:
        """Afterwards at least one of the sequences can run."""
        due = [each.choice for each in running if each.decoding and each.choice.awaits_mask]
        if not due:
            return
        cheap = [choice for choice in due if not choice.mask_was_dear]
        dear = [choice for choice in due if choice.mask_was_dear]
        for first in range(0, len(cheap), _CALL_SIZE):
            if self.compute(cheap[first : first + _CALL_SIZE]) > _CALL_SECONDS:
                return
        if dear and (len(dear) == len(running) or self._clock() >= self._rest_until):
            seconds = 0.0
            # One that only shared a call with a dear mask comes first, and is cleared.
            for choice in sorted(dear, key=lambda each: each.request.dear_mask_seconds):
                own_seconds = self.compute([choice])
                choice.request.dear_mask_seconds += own_seconds
                seconds += own_seconds
                if seconds > _CALL_SECONDS:
                    break
            self._rest_until = self._clock() + seconds

    def compute(self, choices: list[Choice]) -> float:
        """Gives each its mask now, in one call. Returns the seconds that took."""
        started = self._clock()
        masks = self._compute_masks([choice.matcher for choice in choices])
        seconds = self._clock() - started
        for choice, mask in zip(choices, masks, strict=True):
            choice.set_mask(mask)
            choice.mask_was_dear = seconds > _DEAR_SECONDS * len(choices)
        return seconds
