"""One line for each request, written when it ends: what it asked, and what it cost."""

import logging
import re
import time
from collections.abc import Collection
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server.jobs.job import Outcome

# uvicorn's logger, with uvicorn's line at the start of ours, so that its filters and parsers work.
logger = logging.getLogger("uvicorn.access")

OUTCOME_KEY = "tokenmill.outcome"  # Where a route that generates puts that in the ASGI scope.
_CLIENT_LEFT = 499  # As nginx logs a request that was never answered.
# Whoever has the id of a stored response, or of one of its items, can read it. This matches on
# any path, since a client with a wrong base URL sends its ids too.
_STORED_ID = re.compile(r"(?<=_)[0-9a-f]{24,}", re.IGNORECASE)


class AccessLog:
    """ASGI middleware. The line holds nothing of a request's body or query."""

    def __init__(self, app: ASGIApp, unlogged_paths: Collection[str]) -> None:
        self.app = app
        self._unlogged_paths = unlogged_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in self._unlogged_paths or not logger.isEnabledFor(logging.INFO):
            return await self.app(scope, receive, send)
        start, target = time.monotonic(), _target(scope)
        status, has_ended = _CLIENT_LEFT, False

        def log(*notes: str) -> None:
            details = _describe(scope[OUTCOME_KEY], start) if OUTCOME_KEY in scope else []
            details += [f"total={time.monotonic() - start:.3f}s", *notes]
            request = (_client(scope), scope["method"], target, scope.get("http_version", "1.1"))
            ending = " ".join(details).replace("%", "%%")
            logger.info('%s - "%s %s HTTP/%s" %d ' + ending, *request, status)

        async def watch(message: Message) -> None:
            nonlocal status, has_ended
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                has_ended = True
                log()
            await send(message)

        try:
            await self.app(scope, receive, watch)
        finally:
            if not has_ended:
                log("unfinished")


def _describe(outcome: Outcome, start: float) -> list[str]:
    counts = outcome.counts
    details = [f"model={quote(outcome.model_name, safe='/:')}"] if outcome.model_name else []
    details.append(f"in={counts.prompt_tokens}")
    if outcome.has_output:  # A reply that is not streamed is counted only at its end.
        details += [f"cached={counts.cached_tokens}", f"out={counts.completion_tokens}"]
    if outcome.first_token_time:
        details.append(f"first_token={outcome.first_token_time - start:.3f}s")
    if outcome.error_status:
        details.append(f"error={outcome.error_status}")
    return details


def _client(scope: Scope) -> str:
    """It may come from an X-Forwarded-For header, which uvicorn passes on as it was sent."""
    address = "{}:{}".format(*scope["client"]) if scope.get("client") else ""
    return address.encode("unicode_escape").decode()


def _target(scope: Scope) -> str:
    return _STORED_ID.sub("***", quote(scope["path"]))
