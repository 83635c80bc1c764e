"""The output file, which is also the only record of how far a batch has come.

Each result is one appended line, whose `id` names the input and the request's place in it:
`batch_req_<digest of the input>_<position>`. A kill can at worst cut the last line short.
From format 2, an answer also has `tokenmill`: the format, the release, a digest of its request, and
what it was made with. Every later release must resume the files that this one writes.
"""

import codecs
import contextlib
import fcntl
import functools
import json
import os
import re
import shutil
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple, Self

import msgspec

from tokenmill.batch.input import BatchInput, CustomId
from tokenmill.batch.provenance import Provenance
from tokenmill.exceptions import TokenmillError
from tokenmill.version import __version__

_FORMAT = 2
_ID_OPENING = "batch_req_"
_ID = re.compile(_ID_OPENING + r"([0-9a-f]+)_([0-9]{1,18})")
_ABSENT = -1


class BatchResult(NamedTuple):
    position: int  # Among the requests, from 0.
    custom_id: CustomId | None
    status: int | None = None  # None if the line was no request.
    body: Any = None
    error: dict[str, Any] | None = None


class FailedLine(NamedTuple):
    position: int
    message: str


class _Reply(msgspec.Struct):
    model: str | None = None


class _Response(msgspec.Struct):
    body: _Reply


class _Error(msgspec.Struct):
    message: str


class _Record(msgspec.Struct):
    format: int
    release: str = ""
    request: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$")] = "0"
    made_with: Provenance = {}


class _StoredLine(msgspec.Struct):
    id: str
    response: _Response | None
    error: _Error | None
    tokenmill: _Record | None = None


class BatchOutput:
    """It keeps no request that an earlier run refused, since a flag may have been the cause."""

    def __init__(
        self, path: Path, file: IO[bytes], requests: BatchInput, keeps_answers: bool
    ) -> None:
        self._path = path
        self._file = file
        self._requests = requests
        self._id_prefix = f"{_ID_OPENING}{requests.digest}_"
        self._keeps_answers = keeps_answers  # Even those of another input.
        self._torn_offset: int | None = None
        self._offsets = array("q", [_ABSENT]) * len(requests)  # Of each request's line.
        self.displaced = array("q")  # The offsets of answers whose requests have left the input.
        self.displaced_path = path.with_name(f"{path.name}.old")
        # What the stored answers were made with, as JSON, and the first line that has each.
        self.provenances: dict[str, int] = {}
        self.unrecorded_names: dict[str, int] = {}  # Likewise for the models that format 1 names.
        self.is_of_other_release = bytearray(len(requests))  # For each request.
        self.num_done = 0
        self.num_failed = 0
        self.first_failure: FailedLine | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, requests: BatchInput, keeps_answers: bool = False) -> Iterator[Self]:
        """Resumes the file or starts it. If it holds anything else, raises and leaves it alone."""
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TokenmillError(f"Another run-batch is writing {path}.") from None
            output = cls(path, file, requests, keeps_answers)
            output._resume()
            yield output

    def has(self, position: int) -> bool:
        return self._offsets[position] != _ABSENT

    def reply(self, position: int) -> Any:
        return json.loads(self._line_at(self._offsets[position]))["response"]["body"]

    def append(self, result: BatchResult, made_with: Provenance | None) -> None:
        line_id = f"{self._id_prefix}{result.position}"
        response = {"status_code": result.status, "request_id": line_id, "body": result.body}
        line: dict[str, Any] = {
            "id": line_id,
            "custom_id": result.custom_id,
            "response": None if result.status is None else response,
            "error": result.error,
        }
        if made_with:
            request = f"{self._requests.request_digests[result.position]:016x}"
            record = _Record(_FORMAT, __version__, request, made_with)
            line["tokenmill"] = msgspec.structs.asdict(record)
        if self._torn_offset is not None:  # Only now, so that a refused run changes nothing.
            self._file.truncate(self._torn_offset)
            self._torn_offset = None
        offset = self._file.seek(0, os.SEEK_END)
        # ASCII only: some readers end a line at U+2028, and some assume the system's encoding.
        self._file.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        self._note(result.position, offset, result.error["message"] if result.error else None)

    def finish(self) -> None:
        """Puts the lines in the input's order. The file is replaced in one step or not at all."""
        target = self._path.resolve()
        draft = target.with_name(f".{target.name}.{self._requests.digest}")
        if self.displaced:
            self._copy(self.displaced, self.displaced_path, "ab")
        try:
            self._copy(self._offsets, draft, "wb")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def mismatch(self, number: int | None, problem: str) -> TokenmillError:
        return self._refusal(number, problem, "Give --keep-answers to resume it all the same, name")

    def _copy(self, offsets: Iterable[int], path: Path, mode: str) -> None:
        with path.open(mode) as copy:
            shutil.copymode(self._path, path)
            copy.writelines(self._line_at(offset) for offset in offsets if offset != _ABSENT)
            copy.flush()
            os.fsync(copy.fileno())

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline().strip() + b"\n"

    def _resume(self) -> None:
        offset = self._file.seek(0)
        has_other_input = False
        for number, saved in enumerate(self._file, start=1):
            line = saved.removeprefix(codecs.BOM_UTF8)  # An editor may have added one.
            offset += len(saved) - len(line)
            if line.endswith(b"\n"):
                if line.strip():
                    has_other_input |= not self._adopt(line, number, offset)
            elif self._could_begin_a_result(line, has_other_input or self._keeps_answers):
                self._torn_offset = offset
            else:
                raise self._refusal(number, "is not a result for this input")
            offset += len(line)
        if has_other_input and not self._keeps_answers:
            problem = "answers a different input, where a line with no answer yet is another"
            raise self.mismatch(None, f"{problem}, was added or was removed")

    def _could_begin_a_result(self, fragment: bytes, of_any_input: bool) -> bool:
        opening = f'{{"id":"{_ID_OPENING if of_any_input else self._id_prefix}'.encode()
        written = fragment.rstrip(b"\0")  # A power cut leaves NULs.
        return opening.startswith(written[: len(opening)])

    def _adopt(self, line: bytes, number: int, offset: int) -> bool:
        """Returns whether the line was written for this very input."""
        try:
            stored = msgspec.convert(json.loads(line.decode()), _StoredLine)
            parts = _ID.fullmatch(stored.id)
        except (ValueError, RecursionError, msgspec.ValidationError):
            parts = None
        if not parts:
            raise self._refusal(number, "is not a result of run-batch, saved as UTF-8")
        position, record = int(parts[2]), stored.tokenmill
        is_ours = parts[1] == self._requests.digest and position < len(self._offsets)
        if not stored.response:  # It was no request.
            if not is_ours:
                return False
        elif stored.error:
            return is_ours
        elif record is None:
            if not is_ours:
                problem = "answers a different input, and is too old to tell for which request"
                raise self._refusal(number, problem)
            if name := stored.response.body.model:
                self.unrecorded_names.setdefault(name, number)
        elif record.format > _FORMAT:
            raise self._refusal(number, "was written by a later release of tokenmill")
        else:
            self.provenances.setdefault(json.dumps(record.made_with), number)
            if not is_ours:
                self._adopt_from_other_input(int(record.request, 16), position, number, offset)
                return False
        if self.has(position):
            raise self._refusal(number, "repeats an earlier result")
        self.is_of_other_release[position] = not record or record.release != __version__
        self._note(position, offset, stored.error.message if stored.error else None)
        return True

    def _adopt_from_other_input(
        self, request: int, position: int, number: int, offset: int
    ) -> None:
        """An answer only ever goes to the very request that it was made for."""
        if self._keeps_answers:
            candidates = self._positions.get(request, [])
            while candidates and self.has(candidates[-1]):
                candidates.pop()
            if candidates:
                self._note(candidates.pop(), offset, None)
            else:
                self.displaced.append(offset)
        elif position >= len(self._requests):
            raise self.mismatch(number, "answers a different input, which had more requests")
        elif request != self._requests.request_digests[position]:
            line = self._requests.line_of(position)
            raise self.mismatch(
                number, f"answers a different input: its line {line} is another now"
            )

    @functools.cached_property
    def _positions(self) -> dict[int, list[int]]:
        """Those of each request, last first."""
        positions = defaultdict(list)
        for position in reversed(range(len(self._requests))):
            positions[self._requests.request_digests[position]].append(position)
        return positions

    def _note(self, position: int, offset: int, error: str | None) -> None:
        self._offsets[position] = offset
        self.num_done += 1
        if error is not None:
            self.num_failed += 1
            failure = FailedLine(position, error)
            self.first_failure = min(self.first_failure or failure, failure)

    def _refusal(self, number: int | None, problem: str, cure: str = "Name") -> TokenmillError:
        where = f"Line {number} of {self._path}" if number else self._path
        return TokenmillError(
            f"{where} {problem}. The file was left as it is. {cure} another output file, or "
            "delete this one to start again."
        )
