"""One line's result, from the handler that would have answered it over HTTP."""

import asyncio
import hashlib
from http import HTTPStatus

import msgspec

from tokenmill.batch.input import BatchRequest, InvalidLine
from tokenmill.batch.output import Result
from tokenmill.exceptions import EngineDeadError, QueueFullError
from tokenmill.server.app import MODEL_ENDPOINTS
from tokenmill.server.errors import ApiError, as_api_error
from tokenmill.server.http.endpoint import Content, Endpoint
from tokenmill.server.jobs.generation import complete
from tokenmill.server.service import Service

_ENDPOINTS = {endpoint.path: endpoint for endpoint in MODEL_ENDPOINTS}
_RETRY_SECONDS = 0.05


async def answer(service: Service, position: int, entry: BatchRequest | InvalidLine) -> Result:
    """Raises only EngineDeadError, which is no result: the line is still to be answered."""
    if isinstance(entry, InvalidLine):
        return _unsent(position, entry, "invalid_line", entry.problem)
    endpoint = _ENDPOINTS.get(entry.url)
    if endpoint is None:
        problem = f"its url {entry.url[:100]!r} is none of {', '.join(_ENDPOINTS)}"
        return _unsent(position, entry, "invalid_url", problem)
    try:
        reply = await _reply(service, endpoint, entry.body.encode(), position)
    except EngineDeadError:
        raise
    except Exception as cause:
        error = as_api_error(cause)
        body = msgspec.to_builtins(endpoint.errors.describe(error))
        summary = _error(entry, "request_failed", error.message)
        return Result(position, entry.custom_id, error.status.value, body, summary)
    return Result(position, entry.custom_id, HTTPStatus.OK.value, msgspec.json.decode(reply))


async def _reply(service: Service, endpoint: Endpoint, body: bytes, position: int) -> bytes:
    job = await endpoint.answer(service, body, {})
    if isinstance(job, Content):
        return job.body
    if job.is_streamed:
        raise ApiError(
            HTTPStatus.BAD_REQUEST, "stream must be false in a batch.", parameter="stream"
        )
    if job.params.seed is None and len(job.prompts) == 1:  # Several prompts would share the seed.
        job.params.seed = _seed(service.llm.args.seed, position)
    while True:
        try:
            return await complete(service.llm, job)
        except QueueFullError:  # Lines with many prompts have filled it, and they will finish.
            await asyncio.sleep(_RETRY_SECONDS)


def _seed(engine_seed: int, position: int) -> int:
    """The engine's own seeds start again with each run, so a resumed batch would repeat samples."""
    digest = hashlib.sha256(f"{engine_seed} {position}".encode()).digest()
    return int.from_bytes(digest[:7])


def _unsent(position: int, entry: BatchRequest | InvalidLine, code: str, problem: str) -> Result:
    error = _error(entry, code, f"This was not run, because {problem}.")
    return Result(position, entry.custom_id, error=error)


def _error(entry: BatchRequest | InvalidLine, code: str, message: str) -> dict[str, object]:
    return {"code": code, "message": f"Line {entry.line}: {message}", "line": entry.line}
