"""A reply as a list of thoughts, texts and calls, as Responses and Messages have it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

import msgspec

from tokenmill.engine.request import Prompt
from tokenmill.server.errors import ApiError
from tokenmill.server.jobs.job import Progress, TokenCounts, Writer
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

    def __init__(self, *, is_prewarming: bool) -> None:
        self._is_prewarming = is_prewarming  # If so, the request only fills the prefix cache.
        self._segments: list[Segment] = []
        self._is_cut_off = False
        self._is_context_full = False  # Whether that, and not `max_tokens`, cut it off.
        self._stop_string: str | None = None

    def whole(self, choices: list[Progress], counts: TokenCounts) -> Iterator[bytes]:
        (only,) = choices
        for _ in self._absorb(only):
            pass
        yield _encode(self._reply(counts))

    def start(self, prompts: Sequence[Prompt], counts: TokenCounts) -> Iterator[bytes]:
        yield _framed(self._on_start(counts))

    def events(self, progress: Progress, counts: TokenCounts) -> Iterator[bytes]:
        yield _framed(self._absorb(progress))

    def keep_alive(self) -> bytes:
        return _framed(self._on_silence())

    def end(self, counts: TokenCounts) -> bytes:
        return _framed(self._on_end(counts))

    def fail(self, error: ApiError) -> bytes:
        return _framed(self._on_failure(error))

    @abstractmethod
    def _reply(self, counts: TokenCounts) -> object: ...

    @abstractmethod
    def _on_start(self, counts: TokenCounts) -> Iterator[Event]: ...

    @abstractmethod
    def _on_open(self, segment: Segment) -> Iterator[Event]: ...

    @abstractmethod
    def _on_text(self, segment: Segment, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def _on_close(self, segment: Segment) -> Iterator[Event]: ...

    @abstractmethod
    def _on_end(self, counts: TokenCounts) -> Iterator[Event]: ...

    @abstractmethod
    def _on_failure(self, error: ApiError) -> Iterator[Event]: ...

    @abstractmethod
    def _on_silence(self) -> Iterator[Event]: ...

    def _absorb(self, progress: Progress) -> Iterator[Event]:
        for part in progress.parts:
            yield from self._add(part)
        if progress.finish_reason:
            self._is_cut_off = progress.finish_reason not in ("stop", "tool_calls")
            self._is_context_full = progress.is_context_full
            if isinstance(progress.stop_reason, str):
                self._stop_string = progress.stop_reason
            if self._is_prewarming:
                return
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
