"""The one ASGI response. It owns a request from its first byte until its work is released."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Mapping
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from tokenmill.server.errors import ApiError, as_api_error
from tokenmill.server.http.endpoint import EVENT_STREAM, Content, Endpoint
from tokenmill.server.http.keys import check_key
from tokenmill.server.jobs.generation import Generation, complete
from tokenmill.server.jobs.job import Job
from tokenmill.server.service import Service

# The second header keeps nginx from holding chunks back.
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class _ClientLeft(Exception):
    pass


class Exchange:
    """Races the work against the client's leaving, whether or not the reply is streamed.

    Starlette's own responses do not: a plain handler runs on after a disconnect, and a streaming
    generator that never started runs no clean-up.
    """

    def __init__(
        self, service: Service, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service = service
        self._settings = service.settings
        self._endpoint = endpoint
        self._headers = Headers(scope=scope)
        self._receive = receive
        self._send = send
        self._arrival_time = time.monotonic()

    async def run(self) -> None:
        try:
            if not self._endpoint.is_public:
                check_key(self._settings.api_key, self._headers)
            body = await self._read_body()
        except _ClientLeft:
            return
        except ApiError as error:
            return await self._refuse(error)
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._work(body))
            watch = tasks.create_task(self._wait_for_disconnect())
            work.add_done_callback(lambda _: watch.cancel())
            watch.add_done_callback(lambda _: work.cancel())

    async def _read_body(self) -> bytes:
        declared = self._headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        body = bytearray()
        while True:
            try:
                async with asyncio.timeout(self._settings.client_timeout):
                    message = await self._receive()
            except TimeoutError:
                raise ApiError(
                    HTTPStatus.REQUEST_TIMEOUT,
                    f"No more of the body arrived for {self._settings.client_timeout:g} seconds.",
                    headers={"connection": "close"},
                ) from None
            if message["type"] == "http.disconnect":
                raise _ClientLeft
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._settings.max_body_bytes):
            message = f"The body is larger than {limit} bytes, the server's --max-body-bytes."
            raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _work(self, body: bytes) -> None:
        try:
            answer = await self._endpoint.answer(self._service, body, self._headers)
            if isinstance(answer, Content):
                await self._reply(HTTPStatus.OK, answer)
            elif answer.is_streamed:
                await self._stream(answer)
            else:
                reply = await complete(self._service.llm, answer, self._arrival_time)
                await self._reply(HTTPStatus.OK, Content(reply))
        except Exception as error:
            await self._refuse(as_api_error(error))

    async def _stream(self, job: Job) -> None:
        """Raises only before the status line is sent. After that a failure is an event."""
        generation = await Generation.open(self._service.llm, job, self._arrival_time)
        with contextlib.closing(generation):
            await self._start(HTTPStatus.OK, {"content-type": EVENT_STREAM, **_STREAM_HEADERS})
            try:
                while not generation.is_finished:
                    await self._write(await generation.next_events(), is_last=False)
                ending = job.writer.end(generation.tally)
            except Exception as error:
                ending = job.writer.fail(as_api_error(error))
        await self._write(ending, is_last=True)

    async def _refuse(self, error: ApiError) -> None:
        content = Content.of(self._endpoint.errors.describe(error))
        await self._reply(error.status, content, error.headers)

    async def _reply(
        self, status: HTTPStatus, content: Content, headers: Mapping[str, str] = {}
    ) -> None:
        framing = {"content-type": content.media_type, "content-length": str(len(content.body))}
        await self._start(status, {**framing, **content.headers, **headers})
        await self._write(content.body, is_last=True)

    async def _start(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        if self._settings.enable_request_id_headers:
            # Only the header is echoed, which has passed the HTTP parser; never the body's id.
            headers["x-request-id"] = self._headers.get("x-request-id") or uuid.uuid4().hex
        raw = Headers(headers).raw
        await self._send({"type": "http.response.start", "status": status.value, "headers": raw})

    async def _write(self, data: bytes, *, is_last: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
