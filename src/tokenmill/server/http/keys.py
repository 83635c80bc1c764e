"""The API key."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from tokenmill.server.errors import ApiError


def check_key(keys: Sequence[str], headers: Mapping[str, str]) -> int | None:
    """The index of the key that the headers offer, or a 401. Without keys, the server is open."""
    if not keys:
        return None
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else None
    matches = [
        index
        for offer in filter(None, (bearer, headers.get("x-api-key")))
        for index, key in enumerate(keys)
        if _same_secret(offer.encode("latin-1"), key.encode())
    ]
    if not matches:
        challenge = {"www-authenticate": "Bearer"}
        raise ApiError(HTTPStatus.UNAUTHORIZED, "Unauthorized", headers=challenge)
    return matches[0]


def _same_secret(offered: bytes, key: bytes) -> bool:
    """Compares digests, so that the time taken reveals neither the key nor its length."""
    return hmac.compare_digest(hashlib.sha256(offered).digest(), hashlib.sha256(key).digest())
