"""An HTTP client for an OpenAI-compatible server."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp
import msgspec

from tokenmill.bench.reply import ReceivedReply
from tokenmill.bench.sse import MAX_EVENT_BYTES, EventDecoder, OversizedEventError, ServerSentEvent
from tokenmill.bench.wire import error_message
from tokenmill.exceptions import TokenmillError

REQUEST_ID_HEADER = "X-Request-Id"

_LOOKUP_TIMEOUT = 10.0
_READY_POLL_INTERVAL = 0.5
# Below uvicorn's 5 s: reusing a connection as the server closes it would look like its failure.
_KEEPALIVE_TIMEOUT = 2.0
_LINGER_TIMEOUT = 0.25
_QUERY_CHARACTERS = 80  # A rerank's query is the start of its first document.


class UnreachableError(TokenmillError):
    """The server gave no HTTP answer."""


@dataclass(frozen=True)
class Target:
    base_url: str
    endpoint: str = "/v1/completions"
    chat: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 60.0  # For a whole request.
    verify_tls: bool = True
    pooling: Literal["embedder", "reranker"] | None = None  # None if the model generates.

    @property
    def url(self) -> str:
        return self.base_url + self.endpoint

    def body(self, model: str, prompt: str, max_tokens: int, stream: bool = True) -> dict[str, Any]:
        body: dict[str, Any] = {"model": model}
        if self.chat:
            body["messages"] = [{"role": "user", "content": prompt}]
            body["max_completion_tokens"] = max_tokens
        else:
            body |= {"prompt": prompt, "max_tokens": max_tokens}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def pooling_body(self, model: str, texts: Sequence[str]) -> dict[str, Any]:
        """As in vLLM, long texts are cut, since many of these models have a short context."""
        body = {"model": model, "truncate_prompt_tokens": -1}
        if self.pooling == "reranker":
            return body | {"query": texts[0][:_QUERY_CHARACTERS], "documents": texts}
        return body | {"input": texts}

    def logprob_fields(self, count: int) -> dict[str, Any]:
        return {"logprobs": True, "top_logprobs": count} if self.chat else {"logprobs": count}


class ListedModel(msgspec.Struct):
    id: str
    root: str | None = None
    kind: Any = None  # tokenmill says which routes a model is for.


class _ModelList(msgspec.Struct):
    data: list[ListedModel]


class Client:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self.target = target
        self._session = session

    async def get(self, path: str) -> tuple[int, bytes]:
        """The status and the body."""
        try:
            async with (
                asyncio.timeout(_LOOKUP_TIMEOUT),
                self._session.get(self.target.base_url + path, allow_redirects=False) as response,
            ):
                return response.status, await _read_bounded(response)
        except TimeoutError:
            cause = f"no answer within {_LOOKUP_TIMEOUT:g} s"
        except aiohttp.ClientError as error:
            cause = _describe(error)
        raise UnreachableError(f"cannot reach {self.target.base_url}: {cause}")

    async def find_model(self, name: str | None, patience: float = 0.0) -> ListedModel:
        """The model of that name, or the first that suits. Waits `patience` s for a start-up."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                if (await self.get("/v1/models"))[0] < 500:
                    break
            await asyncio.sleep(_READY_POLL_INTERVAL)
        status, body = await self.get("/v1/models")
        try:
            models = msgspec.json.decode(body, type=_ModelList).data
        except (ValueError, RecursionError):
            models = []
        answered = f"{self.target.base_url}/v1/models answered HTTP {status}"
        if status == 401:
            raise TokenmillError(f"{answered}; set OPENAI_API_KEY to the server's key")
        if name is not None:
            return next((model for model in models if model.id == name), ListedModel(name))
        if not models:
            raise TokenmillError(f"{answered} and listed no model; name one with --model")
        wanted = self.target.pooling or "generator"
        return next((model for model in models if model.kind == wanted), models[0])

    async def send(
        self, body: Mapping[str, Any], request_id: str | None, drop_after: int | None = None
    ) -> ReceivedReply:
        """Whatever goes wrong is recorded in the reply, not raised.

        With `drop_after`, hangs up once that many chunks with output have come.
        """
        payload = msgspec.json.encode(body)
        headers = {"Content-Type": "application/json"}
        if request_id is not None:
            headers[REQUEST_ID_HEADER] = request_id
        reply = ReceivedReply(sent_at=time.perf_counter())
        try:
            async with (
                asyncio.timeout(self.target.timeout),
                self._session.post(
                    self.target.url, data=payload, headers=headers, allow_redirects=False
                ) as response,
            ):
                reply.status = response.status
                if response.status != 200:
                    cause = error_message(await _read_bounded(response)) or response.reason
                    reply.fail(f"HTTP {response.status}: {cause}")
                elif not body.get("stream"):
                    reply.absorb(
                        ServerSentEvent(b"", await _read_bounded(response)), time.perf_counter()
                    )
                elif response.content_type == "application/json":
                    reply.fail(f"not a stream: {error_message(await _read_bounded(response))}")
                else:
                    await _read_stream(response, reply, drop_after)
        except TimeoutError:
            reply.fail(f"timed out after {self.target.timeout:g} s")
        except (aiohttp.ClientError, OversizedEventError) as error:
            reply.fail(_describe(error))
        if not reply.dropped:
            reply.close()
        return reply


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    # llama.cpp closes a connection after a stream, unannounced, which fails the next request on it.
    # So connections are reused only where a new one would add a TLS handshake to the latency.
    reuse = target.base_url.lower().startswith("https:")
    connector = aiohttp.TCPConnector(
        limit=0,  # A queue hidden in the pool would be timed as the server's.
        force_close=not reuse,
        keepalive_timeout=_KEEPALIVE_TIMEOUT if reuse else None,
        ssl=target.verify_tls,
    )
    async with aiohttp.ClientSession(
        connector=connector,
        headers={"Accept-Encoding": "identity", **target.headers},  # Compression delays chunks.
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),  # A balancer's cookie would pin us to one replica.
    ) as session:
        yield Client(target, session)


async def _read_stream(
    response: aiohttp.ClientResponse, reply: ReceivedReply, drop_after: int | None
) -> None:
    decoder = EventDecoder()
    while not (reply.saw_done or reply.error):
        if drop_after is not None and len(reply.output_times) >= drop_after:
            reply.dropped = True
            response.close()
            return
        piece = await response.content.readany()
        now = time.perf_counter()
        for event in decoder.feed(piece) if piece else decoder.close():
            reply.absorb(event, now)
        if not piece:
            return
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_LINGER_TIMEOUT):
            await _read_bounded(response)  # Only a body read to its end frees the connection.


async def _read_bounded(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while len(body) < MAX_EVENT_BYTES and (piece := await response.content.readany()):
        body += piece
    return bytes(body)


def _describe(error: Exception) -> str:
    match error:
        case aiohttp.ClientSSLError():
            return f"TLS failed: {error.os_error}"
        case aiohttp.ClientConnectorDNSError():
            return f"cannot resolve {error.host}"
        case aiohttp.ClientOSError(errno=int(number)):
            return os.strerror(number)
        case aiohttp.ClientConnectorError():  # Each of the host's addresses failed its own way.
            return str(error.os_error)
        case aiohttp.ClientPayloadError():
            return "the stream was cut before its end"
        case aiohttp.ClientConnectionError():
            return "the server closed the connection"
        case aiohttp.ClientResponseError():
            return "the answer is not valid HTTP"
        case _:
            return str(error) or type(error).__name__
