"""Lets lines into the engine as it has room, so that none is tokenised only to be turned away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Room:
    """A semaphore whose holders take several places at once, in the order that they asked."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._num_free = capacity
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self, count: int) -> AsyncIterator[None]:
        """A holder that wants more than the capacity runs alone."""
        count = min(count, self._capacity)
        async with self._turn:
            while self._num_free < count:
                self._freed.clear()
                await self._freed.wait()
            self._num_free -= count
        try:
            yield
        finally:
            self._num_free += count
            self._freed.set()
