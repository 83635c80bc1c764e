"""Reads a request's body, for a server and for the ingress of replicas."""

import asyncio
import contextlib
from http import HTTPStatus

from starlette.requests import Request

from tokenmill.api.memory import Account
from tokenmill.server.errors import ApiError
from tokenmill.server.settings import ServerSettings

# A body must grow by this share within each timeout, or a trickle would hold its memory for ever.
_LEAST_GROWTH = 1 / 16


async def read_body(request: Request, settings: ServerSettings, account: Account) -> bytes:
    """Stops one byte past the largest body. Raises ClientDisconnect if the client leaves.

    Bytes are charged as they arrive, so a length that is only declared holds nothing.
    """
    body, goal, seconds = bytearray(), 0.0, settings.client_timeout
    try:
        async with (
            asyncio.timeout(seconds) as timeout,
            contextlib.aclosing(request.stream()) as chunks,
        ):
            async for chunk in chunks:
                kept = chunk[: settings.max_body_bytes + 1 - len(body)]
                account.charge(len(kept))
                body += kept
                if len(body) > settings.max_body_bytes:
                    break
                if len(body) > goal:
                    goal = len(body) * (1 + _LEAST_GROWTH)
                    timeout.reschedule(asyncio.get_running_loop().time() + seconds)
    except TimeoutError:
        message = f"Little or no more of the body arrived for {seconds:g} seconds."
        raise ApiError(
            HTTPStatus.REQUEST_TIMEOUT, message, headers={"connection": "close"}
        ) from None
    return bytes(body)
