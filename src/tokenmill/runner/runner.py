"""The engine's runner, on the native kernels: a step is one call, made without the GIL."""

import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from tokenmill import _native
from tokenmill.checkpoint.adapter import Change
from tokenmill.engine.step import (
    Chunk,
    Draw,
    Drawn,
    GroupShape,
    HeadFacts,
    Sampling,
    Step,
    pool_width,
)
from tokenmill.exceptions import EngineDeadError
from tokenmill.runner.adapter_sites import Site
from tokenmill.runner.adapters import match_changes
from tokenmill.runner.head import DRAFTING, SKIMMING, USUAL
from tokenmill.runner.neighbors import NativeNeighbors
from tokenmill.runner.packs.pack import Pack

_runners: "weakref.WeakSet[NativeRunner]" = weakref.WeakSet()
_lock = threading.Lock()


@dataclass(eq=False, kw_only=True)
class NativeRunner:
    _model: _native.Model | None
    vocab_size: int
    num_blocks: int
    cache_groups: tuple[GroupShape, ...]
    max_rows: int
    free_rows: int
    max_model_len: int
    threads: int
    target: str
    weight_format: str
    weight_bytes: int
    step_bytes: int  # The weights that one row reads.
    weight_digest: str  # Of every number that the kernels were given.
    block_bytes: int
    adapter_sites: Mapping[str, list[Site]]
    screen_bytes: int = 0  # Taken as draws come to need it.
    pack: Pack | None = None
    head: HeadFacts | None = None  # If it has a drafting head.
    block_size: int = _native.BLOCK_SIZE

    def __post_init__(self) -> None:
        self.neighbors = NativeNeighbors(lambda: (runner.neighbors for runner in all_runners()))
        with _lock:
            _runners.add(self)

    @property
    def model(self) -> _native.Model:
        if self._model is None:
            raise EngineDeadError("The model has been closed.")
        return self._model

    def run(self, step: Step) -> list[Drawn]:
        model = self.model
        skims = self.head is not None and any(chunk.skims for chunk in step.chunks)
        mode = SKIMMING if skims else USUAL
        drawn = self.neighbors.step(lambda: model.run(step, mode), model.waited_seconds)
        return list(itertools.starmap(Drawn, drawn))

    def draft(self, step: Step) -> list[Drawn]:
        """Runs the drafting head alone."""
        return list(itertools.starmap(Drawn, self.model.run(step, DRAFTING)))

    def make_adapter(self, changes: Mapping[str, Change]) -> object:
        """The `weights` of an `Adapter`. Raises ValueError if the changes do not fit this model."""
        return self.model.make_adapter(match_changes(changes, self.adapter_sites))

    def view(self, block: int) -> memoryview:
        """A block of the cache. The view keeps the model's memory alive."""
        return self.model.block(block).data

    def logits(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """The logits after each token, for tests and benchmarks. Overwrites the first blocks."""
        count = len(tokens)
        greedy = Sampling()
        tables = self.tables_for(range(-(-count // self.block_size)))
        draws = [Draw(position, greedy) for position in range(count)]
        out = np.empty((count, self.vocab_size), np.float32)
        self.model.compute_logits(Step([Chunk(list(tokens), count, 0, count, tables, draws)]), out)
        return out

    def tables_for(self, blocks: Sequence[int], slot: int = 0) -> list[list[int]]:
        """A chunk's tables without an engine. Recurrent states fill the pool from its end."""
        width, tables = pool_width(self.cache_groups), []
        for index, group in enumerate(self.cache_groups):
            if group.state_blocks:
                end = self.num_blocks - slot * group.state_blocks
                tables.append(list(range(end - group.state_blocks, end)))
            else:
                tables.append([block * width + index for block in blocks])
        return tables

    def promised_bytes(self) -> int:
        """The memory of the cache and the screen that the system has not had to supply yet."""
        if (model := self._model) is None:
            return 0
        untouched = self.num_blocks - model.touched_blocks()
        return untouched * self.block_bytes + model.unwritten_bytes()

    def close(self) -> None:
        """Frees the weights and the cache, once any running step has ended."""
        pack, self._model, self.pack = self.pack, None, None
        if pack:
            pack.close()


def all_runners() -> list[NativeRunner]:
    """The models of this process. They share its memory, and take turns on one thread pool."""
    with _lock:
        return list(_runners)


def is_any_running() -> bool:
    """Whether a model of this process is in a step, or between two."""
    return bool(NativeNeighbors(lambda: (it.neighbors for it in all_runners())).steps_of_others())


def _start_afresh() -> None:
    """A forked child cannot use its parent's models, and may have copied a held lock."""
    global _lock
    _lock = threading.Lock()
    _runners.clear()


os.register_at_fork(after_in_child=_start_afresh)
