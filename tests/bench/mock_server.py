"""Loopback servers whose every byte and pause a test decides."""

import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

DONE = b"data: [DONE]\n\n"
CUT = object()  # In a script: break the connection.
HANG = 3600


def event(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def token(text, finish_reason=None, index=0):
    return event({"choices": [{"index": index, "text": text, "finish_reason": finish_reason}]})


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event({"choices": [], "usage": counts})


def full_answer(body):
    length = body.get("max_tokens") or body["max_completion_tokens"]
    return [*[token(" a")] * (length - 1), token(" z", "length"), usage(10, length), DONE]


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


class MockServer:
    """Lists one model and has no metrics. A subclass supplies `complete`."""

    model_root = None
    tls = None

    def app(self):
        app = web.Application()
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/metrics", self.metrics)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/v1/chat/completions", self.complete)
        return app

    async def models(self, request):
        return web.json_response({"data": [{"id": "mock", "root": self.model_root}]})

    async def metrics(self, request):
        raise web.HTTPNotFound

    @asynccontextmanager
    async def running(self):
        """On the caller's event loop."""
        runner = web.AppRunner(self.app(), handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener, backlog=1024, ssl_context=self.tls).start()
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    @contextmanager
    def in_background(self):
        """On a thread, for tests that run a whole command."""
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        running = self.running()
        try:
            yield asyncio.run_coroutine_threadsafe(running.__aenter__(), loop).result()
        finally:
            asyncio.run_coroutine_threadsafe(running.__aexit__(None, None, None), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


class ScriptedServer(MockServer):
    """Plays `script(body)`: bytes to send, seconds to wait, CUT; or a whole response."""

    def __init__(self, script=full_answer, model_root=None):
        self.script = script
        self.model_root = model_root and str(model_root)
        self.bodies = []
        self.headers = []
        self.connections = set()
        self.num_open = self.most_open = 0

    @property
    def request_ids(self):
        return [headers["X-Request-Id"] for headers in self.headers]

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.connections.add(request.transport)
        steps = self.script(body)
        if isinstance(steps, web.Response):
            return steps
        self.num_open += 1
        self.most_open = max(self.most_open, self.num_open)
        try:
            return await self._play(steps, request)
        finally:
            self.num_open -= 1

    async def _play(self, steps, request):
        response = await open_stream(request)
        for step in steps:
            if step is CUT:
                request.transport.close()
            elif isinstance(step, bytes):
                await response.write(step)
            else:
                await asyncio.sleep(step)
        return response


@contextmanager
def closed_port():
    """The URL of a loopback port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"
