"""The KV pool as a picture of bounded size and bounded cost."""

import math
import time
from collections.abc import Callable

from msgspec import Struct

from tokenmill.engine.cache.blocks import BlockState

MAX_CELLS = 800
# Making a map holds the GIL for a time in proportion to the blocks in use. A map is reused for a
# time in the same proportion, so the cost stays fixed for any pool and any number of viewers.
_KEEP_SECONDS_PER_BLOCK = 50e-6


class PoolMap(Struct):
    """Each cell stands for consecutive blocks. The cells after the listed ones are free."""

    blocks_per_cell: int
    held: list[int]  # For each cell, the number of its blocks in this state.
    cached: list[int]


class PoolMapper:
    def __init__(
        self,
        block_states: Callable[[], bytes],
        num_blocks: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._block_states = block_states
        self._clock = clock
        self._map = PoolMap(max(1, math.ceil(num_blocks / MAX_CELLS)), [], [])
        self._expiry = -math.inf

    def read(self) -> PoolMap:
        if (now := self._clock()) >= self._expiry:
            states, width = self._block_states(), self._map.blocks_per_cell
            cells = [states[start : start + width] for start in range(0, len(states), width)]
            held = [cell.count(BlockState.HELD) for cell in cells]
            cached = [cell.count(BlockState.CACHED) for cell in cells]
            self._map = PoolMap(width, held, cached)
            self._expiry = now + len(states) * _KEEP_SECONDS_PER_BLOCK
        return self._map
