"""Runs the application in this process until a signal or the engine's death, then drains it."""

import asyncio
import contextlib
import functools
import gc
import logging
import resource
import socket
import ssl
import sys
import time
from dataclasses import dataclass
from types import FrameType
from typing import Any, cast

import uvicorn

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.server.app import build_app
from tokenmill.server.http.access_log import AccessLog
from tokenmill.server.http.connection import Connection
from tokenmill.server.http.listener import AcceptPaused, describe, start_listening
from tokenmill.server.service import count_open_requests
from tokenmill.server.settings import ServerSettings

logger = logging.getLogger(__name__)

_SWITCH_SECONDS = 0.0005  # After each step the engine waits up to this long for the GIL.
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and balancers keep a connection, so they close it.
_FLUSH_SECONDS = 2  # For the last errors to reach clients once the engine has stopped.


@dataclass(frozen=True, kw_only=True)
class Hosting:
    """The settings of the process and its socket. `ServerSettings` has the application's."""

    tls: ssl.SSLContext | None = None
    root_path: str = ""
    shutdown_timeout: float = 30.0


def serve(
    llm: AsyncLLM, settings: ServerSettings, listener: socket.socket, hosting: Hosting
) -> int:
    """Returns the exit status. Tunes the interpreter, so it is for a process of its own."""
    server = Server(llm, settings, hosting)
    _raise_file_limit()
    tune_interpreter()
    server.run([listener])
    return 1 if llm.errored else 0


def tune_interpreter() -> None:
    """For a process that exists to serve one engine, once that has loaded."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # Full collections then skip all that was loaded, and stall no stream.


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("tokenmill").setLevel(logging.INFO)


def describe_engine(llm: AsyncLLM) -> str:
    info, context = llm.info, llm.model_config.max_model_len
    return (
        f"Kernels: {info.target} on {info.threads} threads. "
        f"Weights: {info.weight_bytes / 2**20:,.0f} MiB of {info.weight_format}. "
        f"KV cache: up to {info.kv_capacity_tokens:,} tokens. Context: {context:,}."
    )


class Server(uvicorn.Server):
    """Stops the engine when it stops, and stops when the engine does."""

    def __init__(self, llm: AsyncLLM, settings: ServerSettings, hosting: Hosting) -> None:
        protocol = functools.partial(Connection, client_timeout=settings.client_timeout)
        config = uvicorn.Config(
            AccessLog(build_app(llm, settings), settings.disable_access_log_for_endpoints),
            http=cast(type[asyncio.Protocol], protocol),
            loop="asyncio",  # Not uvloop, just because another package has brought it.
            ws="none",
            lifespan="off",
            log_config=None,
            server_header=False,
            root_path=hosting.root_path,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        config.ssl = hosting.tls
        super().__init__(config)
        self._llm = llm
        self._hosting = hosting
        self._has_second_signal = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        (listener,) = sockets
        start_listening(listener)
        asyncio.get_running_loop().set_exception_handler(_report_unless_logged)
        await super().startup(sockets)
        address = describe(listener, "https" if self._hosting.tls else "http")
        logger.info("Serving %s at %s", self._llm.args.model_name, address)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._llm.is_stopped

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again later: a drain is a success."""
        self._has_second_signal = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Open requests get until the timeout or a second signal to finish, and then an error."""
        if num_open := count_open_requests(self._llm):
            timeout = self._hosting.shutdown_timeout
            logger.info("Waiting up to %g s for %d open requests.", timeout, num_open)
        draining = asyncio.create_task(super().shutdown(sockets))  # Ends with the last connection.
        deadline = time.monotonic() + self._hosting.shutdown_timeout
        while self._llm.is_running and not (self._has_second_signal or draining.done()):
            if time.monotonic() >= deadline:
                break
            await asyncio.wait([draining], timeout=0.1)
        self._llm.shutdown(timeout=0)
        await self._llm.wait_stopped()
        await asyncio.wait([draining], timeout=_FLUSH_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining


def _report_unless_logged(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(context.get("exception"), AcceptPaused):
        loop.default_exception_handler(context)


def _raise_file_limit() -> None:
    """Each open request holds a descriptor, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
