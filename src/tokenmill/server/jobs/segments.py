"""A reply as a list of thoughts, texts and calls, which is how Responses and Messages spell it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

import msgspec

from tokenmill.server.errors import ApiError
from tokenmill.server.jobs.job import Advance, Tally, Writer
from tokenmill.text.reply.parser import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    Delta,
    ReasoningDelta,
)

_encode = msgspec.json.Encoder().encode


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


_KINDS = {
    ReasoningDelta: Kind.THOUGHT,
    ContentDelta: Kind.TEXT,
    CallStart: Kind.CALL,
    ArgumentsDelta: Kind.CALL,
}


@dataclass(slots=True)
class Segment:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False  # False while it grows, and for good if it was cut off.

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Event(Protocol):
    @property
    def type(self) -> str: ...


class SegmentWriter(Writer):
    """Cuts one choice into segments. A subclass gives the events for each thing that happens.

    A plain reply is cut by the same code as a stream, so the two cannot differ.
    """

    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._is_cut_off = False
        self._stop_string: str | None = None

    def whole(self, choices: list[Advance], tally: Tally) -> bytes:
        (only,) = choices
        for _ in self._absorb(only, tally):
            pass
        return _encode(self._reply(tally))

    def events(self, advance: Advance, tally: Tally) -> bytes:
        return _framed(self._absorb(advance, tally))

    def end(self, tally: Tally) -> bytes:
        return _framed(self._on_end(tally))

    def fail(self, error: ApiError) -> bytes:
        return _framed(self._on_failure(error))

    @abstractmethod
    def _reply(self, tally: Tally) -> object: ...

    @abstractmethod
    def _on_start(self, tally: Tally) -> Iterator[Event]: ...

    @abstractmethod
    def _on_open(self, segment: Segment) -> Iterator[Event]: ...

    @abstractmethod
    def _on_text(self, segment: Segment, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def _on_close(self, segment: Segment) -> Iterator[Event]: ...

    @abstractmethod
    def _on_end(self, tally: Tally) -> Iterator[Event]: ...

    @abstractmethod
    def _on_failure(self, error: ApiError) -> Iterator[Event]: ...

    def _absorb(self, advance: Advance, tally: Tally) -> Iterator[Event]:
        if advance.is_first:
            yield from self._on_start(tally)
        for part in advance.parts:
            yield from self._add(part)
        if advance.finish_reason:
            self._is_cut_off = advance.finish_reason not in ("stop", "tool_calls")
            if isinstance(advance.stop_reason, str):
                self._stop_string = advance.stop_reason
            if not self._segments:  # Clients read the first segment without looking for one.
                yield from self._open(Kind.TEXT)
            yield from self._close(is_complete=not self._is_cut_off)

    def _add(self, part: Delta) -> Iterator[Event]:
        kind = _KINDS[type(part)]
        if isinstance(part, CallStart):
            yield from self._open(kind, part.id, part.name)
            return
        if not self._segments or self._segments[-1].kind is not kind:
            yield from self._open(kind)
        self._segments[-1].pieces.append(part.text)
        yield from self._on_text(self._segments[-1], part.text)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Event]:
        if self._segments:
            yield from self._close(is_complete=True)
        self._segments.append(Segment(len(self._segments), kind, call_id, name))
        yield from self._on_open(self._segments[-1])

    def _close(self, *, is_complete: bool) -> Iterator[Event]:
        self._segments[-1].is_complete = is_complete
        yield from self._on_close(self._segments[-1])


def _framed(events: Iterable[Event]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (e.type.encode(), _encode(e)) for e in events)
