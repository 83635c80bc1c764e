"""Confines a failure to the request that caused it."""

import itertools
import traceback

from tokenmill.engine.batch import Batch
from tokenmill.engine.request import Request
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step import Drawn, Runner, Step
from tokenmill.exceptions import GenerationError


class NotFiniteError(GenerationError):
    """A logit was infinite or NaN, as when the model's activations overflow.

    The request's blocks may stay cached: whoever shares the overflow would compute it too.
    """

    def __init__(self, message: str = "The model's output for this request is not finite.") -> None:
        super().__init__(message)


class Failures(dict[Request, GenerationError]):
    """The requests that have failed in the current step. They end when it does."""

    def out_of_memory(self, request: Request, cause: MemoryError) -> None:
        error = GenerationError("There was not enough memory for this request.")
        # The traceback is kept as text, since its frames would keep other requests alive.
        error.add_note("".join(traceback.format_exception(cause)))
        self.setdefault(request, error)


def run_apart(
    runner: Runner, batch: Batch, failures: Failures
) -> tuple[list[Drawn], list[Sequence]]:
    """Repeats a step that ran out of memory one request at a time, to find whose fault it was.

    Returns the results of the chunks that ran, and the sequences of those that did not.
    """
    # A copy cannot be repeated, since the failed step may have written over its source.
    copied = {target for _, target in batch.copies}
    has_state = any(group.state_blocks for group in runner.cache_groups)
    results: list[Drawn] = []
    left_out: list[Sequence] = []
    has_gap = False  # A prefill did not run, and later ones may read its blocks.
    groups = itertools.groupby(batch.chunks, lambda each: (each.request, each.decoding))
    for (request, decoding), group in groups:
        sequences = list(group)
        chunks = [batch.chunks[sequence] for sequence in sequences]
        can_repeat = not has_gap
        for sequence, chunk in zip(sequences, chunks, strict=True):
            can_repeat &= all(map(copied.isdisjoint, chunk.tables))
            if has_state and chunk.start and not chunk.state_from:
                # Its state may be half overwritten. If it is to blame, the next failure will show.
                can_repeat, sequence.lease.keeps_state = False, True
        if can_repeat:
            try:
                results += runner.run(Step(chunks))
                continue
            except MemoryError as cause:
                failures.out_of_memory(request, cause)
        left_out += sequences
        has_gap |= not decoding
    return results, left_out
