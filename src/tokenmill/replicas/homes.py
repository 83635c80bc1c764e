"""Which replica has stored a response. It marks the ids that it makes, so no table is needed."""

import hashlib
import re

import msgspec

from tokenmill.replicas.messages import HttpRequest
from tokenmill.server.apis.responses.routes import RESPONSES
from tokenmill.server.errors import SchemaError
from tokenmill.server.http.decoding import decode

_TAGGED_ID = re.compile(r"[a-z]+_([0-9a-f]{8})[0-9a-f]{32,}")


class _Item(msgspec.Struct):
    type: str | None = None
    role: str | None = None
    id: str | None = None


class _References(msgspec.Struct):
    previous_response_id: str | None = None
    input: str | list[_Item] | None = None


def tag_of(replica_id: str) -> str:
    return hashlib.blake2b(replica_id.encode(), digest_size=4).hexdigest()


def home_of(request: HttpRequest) -> str | None:
    """The tag of the replica that holds what a request refers to, if it refers to anything."""
    if not request.path.startswith(RESPONSES.path):
        return None
    if request.method == "POST":
        wanted = _first_reference(request.body)
    else:
        wanted = request.path.rpartition("/")[2]
    tagged = _TAGGED_ID.fullmatch(wanted or "")
    return tagged[1] if tagged else None


def _first_reference(body: bytes) -> str | None:
    try:
        fields = decode(body, _References)  # Under the replicas' limits, and as they read it.
    except SchemaError:
        return None  # A bad body is the replica's to refuse.
    items = fields.input if isinstance(fields.input, list) else []
    ids = (item.id for item in items if item.type in ("item_reference", None) and not item.role)
    return fields.previous_response_id or next(ids, None)
