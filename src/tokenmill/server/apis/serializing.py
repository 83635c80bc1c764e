"""JSON that is made piece by piece, for replies too large to hold."""

from collections.abc import Iterator

import msgspec

_HOLE = b"\0"  # No JSON text has this byte, so it can mark where an iterator's items belong.


def serialize(value: object) -> Iterator[bytes]:
    """An iterator anywhere in `value` becomes an array, and is read only when its turn comes."""
    iterators: list[Iterator[object]] = []

    def leave_hole(unknown: object) -> msgspec.Raw:
        if not isinstance(unknown, Iterator):
            raise NotImplementedError(f"Cannot serialize {type(unknown)}.")
        iterators.append(unknown)
        return msgspec.Raw(_HOLE)

    first, *others = msgspec.json.encode(value, enc_hook=leave_hole).split(_HOLE)
    yield first
    for items, after in zip(iterators, others, strict=True):
        yield b"["
        for index, item in enumerate(items):
            if index:
                yield b","
            yield from serialize(item)
        yield b"]" + after
