"""What the scheduler asks of a source of drafts.

A guess costs rows, never correctness: each position is drawn as if there were no draft, and the
draft is kept only as far as it equals what was drawn.

A constrained sequence has a `scout`. The scheduler cuts a draft where its grammar forbids a token,
so a drafter may ignore it, but guesses better if it draws under `scout.mask_after(draft)`.
"""

from collections.abc import Mapping
from typing import Protocol

from tokenmill.engine.batch import Batch
from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.sequence import Sequence


class Drafter(Protocol):
    """Subclass it to take the defaults."""

    pool: BlockPool | None = None  # If it has a cache of its own.

    def propose(self, limits: Mapping[Sequence, int], batch: Batch) -> dict[Sequence, list[int]]:
        """Drafts within each sequence's limit, which together fit the batch's free rows."""

    def forget(self, sequence: Sequence) -> None:
        """Gives back all that it holds for a sequence that has ended."""

    def note_step(self, batch: Batch) -> None:
        """Every step is noted before it runs, with or without drafts."""
        return
