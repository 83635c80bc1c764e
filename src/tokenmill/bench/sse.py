"""Server-sent events, decoded from bytes that may be split anywhere."""

from dataclasses import dataclass

MAX_EVENT_BYTES = 16 << 20
_BYTE_ORDER_MARK = "\ufeff".encode()


class OversizedEventError(Exception):
    def __init__(self) -> None:
        super().__init__(f"an event is larger than {MAX_EVENT_BYTES >> 20} MiB")


@dataclass(frozen=True, slots=True)
class ServerSentEvent:
    name: bytes
    data: bytes


class EventDecoder:
    """Stays in bytes throughout: only CR and LF end a line, and no character is decoded in part."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._after_carriage_return = False
        self._name = b""
        self._data = bytearray()

    def feed(self, piece: bytes) -> list[ServerSentEvent]:
        """The events that this piece completes."""
        if self._after_carriage_return:
            piece = piece.removeprefix(b"\n")
        self._after_carriage_return = piece.endswith(b"\r")
        events = []
        for part in piece.splitlines(keepends=True):
            self._line += part
            if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
                raise OversizedEventError
            if part.endswith((b"\r", b"\n")) and (event := self._end_line()):
                events.append(event)
        return events

    def close(self) -> list[ServerSentEvent]:
        """The last event, if the server left out the blank line after it."""
        return self.feed(b"\r\r")

    def _end_line(self) -> ServerSentEvent | None:
        line = bytes(self._line).rstrip(b"\r\n").removeprefix(_BYTE_ORDER_MARK)
        self._line.clear()
        if not line:
            event = ServerSentEvent(self._name, bytes(self._data[:-1]))
            self._name = b""
            self._data.clear()
            return event if event.data else None
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
        elif field == b"event":
            self._name = value.removeprefix(b" ")
        return None
