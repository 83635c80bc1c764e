"""Whose request this is. It follows the request into its tasks and onto the workers."""

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator

_scope: contextvars.ContextVar[str | None] = contextvars.ContextVar("scope", default=None)


@contextlib.contextmanager
def calling_with(api_key: str | None) -> Iterator[None]:
    """For the whole of a server's request. On an open server, the key is None."""
    digest = "" if api_key is None else hashlib.sha256(b"scope" + api_key.encode()).hexdigest()
    token = _scope.set(digest)
    try:
        yield
    finally:
        _scope.reset(token)


def caller_scope() -> str:
    """Stands for the caller's API key, and is empty without one. Caches keep scopes apart."""
    return _scope.get() or ""


def scoped_salt(cache_salt: str | None) -> str | None:
    """No salt that a client chooses gives another scope's, even once the server has no keys."""
    scope = _scope.get()
    if scope is None or (not scope and cache_salt is None):
        return cache_salt
    return ascii((scope, cache_salt))
