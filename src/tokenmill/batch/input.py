"""The requests of a batch, checked once and then kept on disk."""

import hashlib
import itertools
import json
import pickle
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import msgspec
import numpy as np

from tokenmill.exceptions import TokenmillError
from tokenmill.server.settings import ServerSettings
from tokenmill.utils.json_rows import PIECE_CHARACTERS, BrokenRow, JsonRow, RowScanner
from tokenmill.utils.textfile import read_pieces

MAX_ROW_CHARACTERS = ServerSettings.max_body_bytes
_DIGEST_CHARACTERS = 24

CustomId = str | int


class BatchRequest(NamedTuple):
    line: int
    custom_id: CustomId
    url: str
    body: str  # As JSON.


class InvalidLine(NamedTuple):
    line: int
    custom_id: CustomId | None
    problem: str


class _Envelope(msgspec.Struct):
    custom_id: CustomId
    url: str
    body: dict[str, Any]
    method: Literal["POST", "post"] | None = None


class BatchInput:
    """Copies the requests to `spool`, a nameless file of our own.

    So the input may be a pipe, or change while the batch runs.
    """

    def __init__(self, path: Path, spool: IO[bytes]) -> None:
        self._spool = spool
        digest = hashlib.sha256()
        id_hashes = array("q")
        self.request_digests = array("Q")
        has_objects = False
        pieces = read_pieces(path, PIECE_CHARACTERS)
        for row in RowScanner(path, pieces, MAX_ROW_CHARACTERS, id_key="custom_id").rows():
            entry = _entry(row)
            pickle.dump(entry, spool)
            digest.update(identity := _identity(entry))
            self.request_digests.append(int.from_bytes(hashlib.sha256(identity).digest()[:8]))
            if entry.custom_id is not None:
                id_hashes.append(hash(repr(entry.custom_id)))
            has_objects |= isinstance(row, JsonRow)
        if not has_objects:
            raise TokenmillError(f"{path} holds no requests. It needs a JSON object on each line.")
        self.digest = digest.hexdigest()[:_DIGEST_CHARACTERS]
        self.num_repeated_ids = len(id_hashes) - len(np.unique(id_hashes))

    def __len__(self) -> int:
        return len(self.request_digests)

    def __iter__(self) -> Iterator[BatchRequest | InvalidLine]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(len(self)))

    def line_of(self, position: int) -> int:
        return next(itertools.islice(self, position, None)).line


def _entry(row: JsonRow | BrokenRow) -> BatchRequest | InvalidLine:
    if isinstance(row, BrokenRow):
        return InvalidLine(row.line, None, row.problem)
    custom_id = row.value.get("custom_id")  # Even a bad row keeps it, so its owner can find it.
    if type(custom_id) not in (str, int):
        return InvalidLine(row.line, None, "it needs a custom_id, which is a string")
    try:
        envelope = msgspec.convert(row.value, _Envelope)
        # This encoder keeps a NaN or half a surrogate pair, for the handler to refuse by name.
        body = json.dumps(envelope.body, separators=(",", ":"))
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        return InvalidLine(row.line, custom_id, f"it is not a request ({error})")
    return BatchRequest(row.line, envelope.custom_id, envelope.url, body)


def _identity(entry: BatchRequest | InvalidLine) -> bytes:
    """What decides an entry's result, and not how it was saved. Stored outputs depend on this."""
    asked = [entry.url, entry.body] if isinstance(entry, BatchRequest) else []
    return json.dumps([entry.custom_id, *asked]).encode()
