"""The listening socket. It is claimed before the model loads and opened once that is done."""

import contextlib
import errno
import ipaddress
import logging
import math
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.exceptions import TokenmillError

logger = logging.getLogger(__name__)

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_WARNING_SECONDS = 60  # Between two lines about a shortage that lasts.


class AcceptPaused(OSError):
    """Makes asyncio stop accepting for a second. It has been logged already."""


class _Listener(socket.socket):
    """Out of descriptors, asyncio would try, log and schedule a retry 2,048 times in a row."""

    _has_just_paused = False
    _warning_time = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_just_paused:
            self._has_just_paused = False
            raise BlockingIOError  # This ends asyncio's loop of attempts.
        try:
            return super().accept()
        except OSError as error:
            if error.errno not in _SHORTAGES:
                raise
            self._has_just_paused = True
            if time.monotonic() - self._warning_time > _WARNING_SECONDS:
                self._warning_time = time.monotonic()
                logger.warning("New connections must wait until others close: %s.", error.strerror)
            raise AcceptPaused(*error.args) from None


@contextlib.contextmanager
def claim_port(host: str, port: int) -> Iterator[socket.socket]:
    """Binds without listening, so that probes are refused until the server can answer."""
    listener, address = _unbound(host, port)
    with listener:
        with _explained(f"{host}:{port}", "--port"):
            try:
                listener.bind(address)  # Exclusively, so that a second server fails at once.
            except OSError:
                _allow_reuse(listener)  # A predecessor's closed connections may linger here.
                listener.bind(address)
        yield listener


@contextlib.contextmanager
def reserve_port(host: str, port: int) -> Iterator[socket.socket]:
    """Holds a port for Ray's proxy, which binds with SO_REUSEPORT and so can bind beside us."""
    holder, address = _unbound(host, port)
    with holder:
        with _explained(f"{host}:{port}", "--port"):
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            holder.bind(address)
            # That succeeds beside another such proxy too, and the two would split the clients.
            with socket.socket(holder.family) as probe:
                probe.settimeout(1)
                if probe.connect_ex(holder.getsockname()) == 0:
                    raise OSError(errno.EADDRINUSE, None)
        yield holder


@contextlib.contextmanager
def claim_path(path: str) -> Iterator[socket.socket]:
    """Binds a Unix socket, in place of one that a killed server left behind."""
    with _Listener(socket.AF_UNIX) as listener:
        with _explained(path, "--uds"):
            if _is_abandoned(path):
                os.unlink(path)
            listener.bind(path)
            listener.listen()  # At once: a socket that refuses connections looks abandoned.
        try:
            yield listener
        finally:
            Path(path).unlink(missing_ok=True)


def start_listening(listener: socket.socket) -> None:
    _allow_reuse(listener)  # Connections inherit this, and then do not block a successor.
    with _explained(f"{listener.getsockname()}", "--port"):
        listener.listen()


def describe(listener: socket.socket, scheme: str) -> str:
    """Where clients connect, and who can."""
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    if ipaddress.ip_address(host).is_loopback:
        return f"{url} (this machine only; --host 0.0.0.0 opens it to others)"
    return url


def _unbound(host: str, port: int) -> tuple[socket.socket, tuple[Any, ...]]:
    with _explained(f"{host}:{port}", "--port"):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda info: info[0])  # IPv4 first.
        return _Listener(family, kind, protocol), address


def _allow_reuse(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)


def _is_abandoned(path: str) -> bool:
    if not Path(path).is_socket():
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED


@contextlib.contextmanager
def _explained(address: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            cause = f"it is already in use; stop what uses it, or choose another {flag}"
        raise TokenmillError(f"Cannot listen on {address}: {cause}.") from None
