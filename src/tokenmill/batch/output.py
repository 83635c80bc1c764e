"""The output file, which is also the only record of how far a batch has come.

Each result is one appended line, whose `id` names the input and the request's place in it:
`batch_req_<digest of the input>_<position>`. A kill can at worst cut the last line short.
This is a stored format: every later release must resume the files that this one writes.
"""

import codecs
import contextlib
import fcntl
import json
import os
import re
import shutil
from array import array
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from tokenmill.batch.input import BatchInput, CustomId
from tokenmill.exceptions import TokenmillError

_ID = re.compile(r"batch_req_([0-9a-f]+)_([0-9]{1,18})")
_ABSENT = -1
_SERVER_ERROR = HTTPStatus.INTERNAL_SERVER_ERROR


class BatchResult(NamedTuple):
    position: int  # Among the requests, from 0.
    custom_id: CustomId | None
    status: int | None = None  # None if the line was no request.
    body: Any = None
    error: dict[str, Any] | None = None


class FailedLine(NamedTuple):
    position: int
    message: str


class BatchOutput:
    def __init__(self, path: Path, file: IO[bytes], requests: BatchInput, model: str) -> None:
        self._path = path
        self._file = file
        self._digest = requests.digest
        self._id_prefix = f"batch_req_{requests.digest}_"
        self._model = model
        self._offsets = array("q", [_ABSENT]) * len(requests)  # Of each request's line.
        self.num_done = 0
        self.num_failed = 0
        self.first_failure: FailedLine | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, requests: BatchInput, model: str) -> Iterator[Self]:
        """Resumes the file or starts it. If it holds anything else, raises and leaves it alone."""
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TokenmillError(f"Another run-batch is writing {path}.") from None
            output = cls(path, file, requests, model)
            output._resume()
            yield output

    def has(self, position: int) -> bool:
        return self._offsets[position] != _ABSENT

    def append(self, result: BatchResult) -> None:
        line_id = f"{self._id_prefix}{result.position}"
        response = {"status_code": result.status, "request_id": line_id, "body": result.body}
        line = {
            "id": line_id,
            "custom_id": result.custom_id,
            "response": None if result.status is None else response,
            "error": result.error,
        }
        offset = self._file.seek(0, os.SEEK_END)
        # ASCII only: some readers end a line at U+2028, and some assume the system's encoding.
        self._file.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        self._note(result.position, offset, result.error)

    def finish(self) -> None:
        """Puts the lines in the input's order. The file is replaced in one step or not at all."""
        target = self._path.resolve()
        draft = target.with_name(f".{target.name}.{self._digest}")
        try:
            with draft.open("wb") as ordered:
                shutil.copymode(target, draft)
                for offset in self._offsets:
                    if offset != _ABSENT:
                        self._file.seek(offset)
                        ordered.write(self._file.readline().strip() + b"\n")
                ordered.flush()
                os.fsync(ordered.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _resume(self) -> None:
        offset = self._file.seek(0)
        for number, saved in enumerate(self._file, start=1):
            line = saved.removeprefix(codecs.BOM_UTF8)  # An editor may have added one.
            offset += len(saved) - len(line)
            if not line.endswith(b"\n") and self._could_begin_a_result(line):
                self._file.truncate(offset)
                return
            if not line.endswith(b"\n"):
                raise self._refusal(number, "is not a result for this input")
            if line.strip():
                self._adopt(line, number, offset)
            offset += len(line)

    def _could_begin_a_result(self, fragment: bytes) -> bool:
        opening = f'{{"id":"{self._id_prefix}'.encode()
        written = fragment.rstrip(b"\0")  # A power cut leaves NULs.
        return opening.startswith(written[: len(opening)])

    def _adopt(self, line: bytes, number: int, offset: int) -> None:
        try:
            stored = json.loads(line.decode())
        except (ValueError, RecursionError):
            stored = None
        match stored:
            case {"id": str(line_id), "error": None | {"message": str()} as error} if (
                parts := _ID.fullmatch(line_id)
            ):
                digest, position = parts[1], int(parts[2])
            case _:
                raise self._refusal(number, "is not a result of run-batch, saved as UTF-8")
        if digest != self._digest or position >= len(self._offsets):
            raise self._refusal(number, "answers a different input")
        match stored:
            case {"response": {"status_code": int(code)}} if code >= _SERVER_ERROR:
                return  # The request was not at fault, so it is run again.
            case {"response": {"body": {"model": model}}} if model != self._model:
                raise self._refusal(number, f"is an answer of {model}, not of {self._model}")
        if self.has(position):
            raise self._refusal(number, "repeats an earlier result")
        self._note(position, offset, error)

    def _note(self, position: int, offset: int, error: dict[str, Any] | None) -> None:
        self._offsets[position] = offset
        self.num_done += 1
        if error:
            self.num_failed += 1
            failure = FailedLine(position, error["message"])
            self.first_failure = min(self.first_failure or failure, failure)

    def _refusal(self, number: int, problem: str) -> TokenmillError:
        return TokenmillError(
            f"Line {number} of {self._path} {problem}, so the file was left as it is. "
            "Name another output file, or delete this one to start again."
        )
