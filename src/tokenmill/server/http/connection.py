"""One HTTP connection, which reports every client that leaves and drops every one that stalls."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_PIPELINED_BYTES = 2**20


class Connection(H11Protocol):
    """Builds on h11, since uvicorn's httptools protocol loses a disconnect under pipelining.

    The application cannot drop a stalled reader itself: when it gives up, uvicorn closes the
    transport, which waits for ever to flush. Here it also costs nothing while writes go through.
    """

    def __init__(self, *args: Any, client_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._client_timeout = client_timeout
        self._stall_check: asyncio.TimerHandle | None = None
        self.access_log = False  # `AccessLog` writes a fuller line, once the request has ended.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=1, low=0)  # Pause as soon as the kernel is full.
        self._close_if_silent()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_stall_check()
        if self.timeout_keep_alive_task is not None:  # After a reset, it would keep us in memory.
            self.timeout_keep_alive_task.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # A pipelined request makes uvicorn stop reading, and only a read reveals a disconnect.
        is_answering = self.conn.their_state is h11.DONE
        if is_answering and len(self.conn.trailing_data[0]) < _MAX_PIPELINED_BYTES:
            self.flow.resume_reading()
        if self.conn.our_state in (h11.IDLE, h11.DONE):
            self._close_if_silent()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._schedule_stall_check()

    def resume_writing(self) -> None:
        self._cancel_stall_check()
        super().resume_writing()

    def _close_if_silent(self) -> None:
        """uvicorn times a connection only after a reply, and stops at the next byte."""
        self.timeout_keep_alive_task = self.loop.call_later(
            self._client_timeout, self.timeout_keep_alive_handler
        )

    def _schedule_stall_check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._stall_check = self.loop.call_later(self._client_timeout, self._check_stall, unsent)

    def _check_stall(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._schedule_stall_check()
        else:
            self.transport.abort()

    def _cancel_stall_check(self) -> None:
        if self._stall_check is not None:
            self._stall_check.cancel()
