"""A reply's pieces, joined into chunks without holding up the event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable

_CHUNK_BYTES = 2**20
_SLICE_SECONDS = 0.005  # How long one reply is serialized before other requests get the loop.


async def in_chunks(pieces: Iterable[bytes]) -> AsyncGenerator[bytes]:
    """Joins pieces up to a size, and lets the event loop run while they are made."""
    chunk = bytearray()
    slice_start = time.monotonic()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
        if time.monotonic() - slice_start > _SLICE_SECONDS:
            await asyncio.sleep(0)
            slice_start = time.monotonic()
    if chunk:
        yield bytes(chunk)
