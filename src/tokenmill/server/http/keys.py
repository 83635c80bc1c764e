"""The API key."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from tokenmill.server.errors import ApiError


def check_key(keys: Sequence[str], headers: Mapping[str, str]) -> None:
    """Raises unless the headers offer one of the keys. Without keys, the server is open."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else None
    matches = [
        _same_secret(offer.encode("latin-1"), key.encode())
        for offer in filter(None, (bearer, headers.get("x-api-key")))
        for key in keys
    ]
    if keys and not any(matches):
        challenge = {"www-authenticate": "Bearer"}
        raise ApiError(HTTPStatus.UNAUTHORIZED, "Unauthorized", headers=challenge)


def _same_secret(offered: bytes, key: bytes) -> bool:
    """Compares digests, so that the time taken reveals neither the key nor its length."""
    return hmac.compare_digest(hashlib.sha256(offered).digest(), hashlib.sha256(key).digest())
