"""Walks a choice's grammar ahead of its tokens, to give each drafted position a mask.

Its matchers share no limit with the choice's own, so no path that it tries can change an answer.
Nor is it trusted: a draw under its mask counts only if the choice's own mask turns out the same.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill.engine.choice import Choice
from tokenmill.engine.request import Matcher

MaskFunction = Callable[[list[Any]], list[bytes | None]]  # A mask per matcher; None if it failed.

# A path that is not taken may be slow where the answer is not, so scouts are paid from an account.
_MOST_SECONDS = 0.1
_SECONDS_PER_TOKEN = 0.002  # Some twenty usual masks.


class Scout:
    """Ask it only while the choice has its mask, and no draft among its tokens."""

    def __init__(
        self, choice: Choice, compute_masks: MaskFunction, clock: Callable[[], float]
    ) -> None:
        self.masks: list[bytes] = []  # The one after each token of the latest path.
        self._choice, self._compute_masks, self._clock = choice, compute_masks, clock
        self._path: list[int] = []
        self._start = len(choice.tokens)  # The position of the path's first token.
        self._behind: Matcher | None = None  # It follows the choice's own tokens.
        self._num_followed = len(choice.request.prepared.prompt)
        self._ahead: Matcher | None = None  # At the end of the path, if that may go on.
        self._has_given_up = False
        self._seconds = _MOST_SECONDS

    def mask_after(self, draft: list[int]) -> bytes | None:
        """For the token after the draft. None if the draft cannot be checked that far."""
        if len(self.walk(draft)) < len(draft) or self._seconds <= 0 or self._has_given_up:
            return None
        return self.masks[len(draft) - 1] if draft else self._choice.mask

    def walk(self, draft: list[int]) -> list[int]:
        """Finds the masks along a draft. Returns as much of it as the grammar allows."""
        num_new = len(self._choice.tokens) - self._start
        if num_new or self._path[: len(draft)] != draft[: len(self._path)]:
            self._seconds = min(self._seconds + num_new * _SECONDS_PER_TOKEN, _MOST_SECONDS)
            self._start += num_new
            self._path, self.masks, self._ahead = [], [], None
        try:
            for token in draft[len(self._path) :]:
                if not (self._may_try(token) and self._follow()):
                    break
                with self.paying():
                    if not self._extend(token):
                        break
        except MemoryError:  # No answer needs a draft.
            self._has_given_up, self._behind, self._ahead = True, None, None
        return draft[: len(self._path)]

    @contextlib.contextmanager
    def paying(self) -> Iterator[None]:
        """The block's time comes out of the account."""
        started = self._clock()
        yield
        self._seconds -= self._clock() - started

    def _may_try(self, token: int) -> bool:
        """A token that ends the choice needs no row, and may change how the next is drawn."""
        prepared = self._choice.request.prepared
        if self._has_given_up or token in prepared.eos_ids or token in prepared.stop_ids:
            return False
        mask = self.masks[-1] if self.masks else self._choice.mask
        return mask is not None and bool(mask[token // 8] >> token % 8 & 1)

    def _follow(self) -> bool:
        """Catches up with the choice, as far as there is time. True if some is left."""
        choice = self._choice
        while self._seconds > 0 and self._num_followed < len(choice.tokens):
            own, token = choice.request.prepared.matcher, choice.tokens[self._num_followed]
            assert own is not None
            with self.paying():
                self._behind = self._behind or own.independent_copy()
                if self._behind is None or not self._behind.accept(token):
                    self._has_given_up, self._behind = True, None
                    return False
            self._num_followed += 1
        return self._seconds > 0

    def _extend(self, token: int) -> bool:
        assert self._behind is not None
        ahead = self._ahead if self._path else self._behind.copy()
        self._ahead = None
        if ahead is not None and ahead.accept(token) and (mask := self._compute_masks([ahead])[0]):
            self.masks.append(mask)
            self._path.append(token)
            self._ahead = ahead
        return self._ahead is not None
