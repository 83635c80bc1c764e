"""POST /api/pull and DELETE /api/delete, which a flag turns on."""

import asyncio
import dataclasses
import hashlib
import threading
from collections.abc import AsyncGenerator
from http import HTTPStatus

from tokenmill.config import QUANTIZATIONS
from tokenmill.exceptions import TokenmillError
from tokenmill.loading.pulling import Progress, is_hub_name, pull
from tokenmill.server.apis.ollama.errors import OLLAMA_ERRORS, error_reply
from tokenmill.server.apis.ollama.models import name_in
from tokenmill.server.apis.ollama.names import own_name
from tokenmill.server.apis.ollama.replies import PullStatus
from tokenmill.server.apis.ollama.requests import NamingRequest, PullRequest
from tokenmill.server.apis.ollama.writer import as_line
from tokenmill.server.errors import ApiError, as_api_error
from tokenmill.server.http.endpoint import JSON, NDJSON, Content, Feed, JsonEndpoint, RequestHead
from tokenmill.server.service import Service
from tokenmill.server.shelf.shelf import Downloaded
from tokenmill.utils.unicode import excerpt

MAX_OPEN_PULLS = 2  # Each takes a thread that listing the models also draws on.
_REPORT_SECONDS = 0.5
_open_pulls = threading.BoundedSemaphore(MAX_OPEN_PULLS)


class _Download:
    """Runs on a thread of its own, which the client's leaving ends at the next report."""

    def __init__(self, service: Service, name: str) -> None:
        self._shelf = service.shelf
        self._args = dataclasses.replace(_downloaded(service).args, model=name)
        if self._args.quantization in QUANTIZATIONS:  # A file that refuses it runs as it is.
            self._args.quantization = None
        self.files: dict[str, Progress] = {}
        self.is_cancelled = False

    def run(self) -> ApiError | None:
        if not _open_pulls.acquire(blocking=False):
            message = f"{MAX_OPEN_PULLS} models are being pulled already, which is the limit."
            return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message, headers={"retry-after": "10"})
        try:
            pull(self._args, self._note)
            self._shelf.refresh()
        except TokenmillError as error:
            return ApiError(HTTPStatus.BAD_REQUEST, str(error))
        except Exception as error:
            return as_api_error(error)
        finally:
            _open_pulls.release()
        return None

    def _note(self, progress: Progress) -> None:
        if self.is_cancelled:
            raise TokenmillError("The client has left.")
        self.files = self.files | {progress.file: progress}  # The event loop reads it.


def _pull(service: Service, wire: PullRequest, head: RequestHead) -> Feed:
    name, is_streamed = name_in(wire).removesuffix(":latest"), wire.stream is not False
    if "/" not in name or not is_hub_name(name):
        raise ApiError(
            HTTPStatus.BAD_REQUEST,
            f"tokenmill pulls from Hugging Face alone, and `{excerpt(name, 256)}` is no name like "
            "hf.co/OWNER/MODEL:Q4_K_M. What Ollama itself pulls is served from its store.",
        )
    return Feed(_statuses(_Download(service, name), is_streamed), NDJSON if is_streamed else JSON)


async def _statuses(download: _Download, is_streamed: bool) -> AsyncGenerator[bytes]:
    task = asyncio.ensure_future(asyncio.to_thread(download.run))
    try:
        if is_streamed:
            yield as_line(PullStatus("pulling manifest"))
        while not task.done():
            await asyncio.wait([task], timeout=_REPORT_SECONDS)
            for progress in download.files.values() if is_streamed else ():
                yield as_line(_status_of(progress))
    finally:
        download.is_cancelled = True
    if (error := task.result()) and not is_streamed:
        raise error
    yield as_line(error_reply(error) if error else PullStatus("success"))


def _status_of(progress: Progress) -> PullStatus:
    """Clients draw a bar for each digest, so the file's name stands for its content."""
    digest = hashlib.sha256(progress.file.encode()).hexdigest()
    return PullStatus(f"pulling {progress.file}", f"sha256:{digest}", progress.total, progress.done)


def _delete(service: Service, wire: NamingRequest, head: RequestHead) -> Content:
    from tokenmill.loading.removal import NotDownloadedError, plan_removal  # It imports the Hub's.

    downloaded, name = _downloaded(service), own_name(service, name_in(wire))
    try:
        plan_removal(downloaded.catalog, name, downloaded.args.pack_dir).execute()
    except NotDownloadedError as error:
        raise ApiError(HTTPStatus.NOT_FOUND, str(error), parameter="model") from None
    except TokenmillError as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, str(error)) from None
    finally:
        service.shelf.refresh()
    return Content(b"{}")


def _downloaded(service: Service) -> Downloaded:
    if service.shelf.downloaded is None:
        message = "This server offers only the models that it was given. Start it with no model."
        raise ApiError(HTTPStatus.BAD_REQUEST, message)
    return service.shelf.downloaded


PULL = JsonEndpoint(
    path="/api/pull",
    summary="Download a model from Hugging Face",
    takes=PullRequest,
    handler=_pull,
    gives=PullStatus,
    streams=PullStatus,
    stream_type=NDJSON,
    errors=OLLAMA_ERRORS,
)
DELETE = JsonEndpoint(
    path="/api/delete",
    method="DELETE",
    summary="Remove a model from the Hugging Face cache",
    takes=NamingRequest,
    handler=_delete,
    errors=OLLAMA_ERRORS,
)
