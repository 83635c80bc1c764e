"""A server that keeps the three promises, and one subclass for each way to break them."""

import asyncio
import random
from dataclasses import dataclass

from aiohttp import web

from tests.bench.mock_server import DONE, HANG, MockServer, event, open_stream

WORDS = ["amber", "brook", "cedar", "dune", "ember", "fjord", "grove", "heath", "islet", "jetty"]


@dataclass(eq=False)
class Job:
    label: str
    body: dict
    position: int = 0
    aborted: bool = False

    @property
    def prompt(self):
        return self.body.get("prompt") or self.body["messages"][0]["content"]

    @property
    def length(self):
        return self.body.get("max_tokens") or self.body["max_completion_tokens"]


class MockEngine(MockServer):
    """A step takes a few turns of the event loop. So on the client's own loop, requests overlap in
    the same way however busy the machine is; on another thread, give it `step_seconds`."""

    def __init__(self, step_seconds=0):
        self.step_seconds = step_seconds
        self.live = []
        self.num_generated = 0

    def gauges(self):
        return {
            "vllm:num_requests_running": len(self.live),
            "vllm:num_requests_waiting": 0,
            "vllm:kv_cache_usage_perc": len(self.live) / 100,
            "tokenmill:live_requests": len(self.live),
        }

    def namesakes(self, job):
        return [other for other in self.live if other.label == job.label and other is not job]

    def num_choices(self, job):
        return job.body.get("n", 1)

    def admit(self, job):
        self.live.append(job)

    def release(self, job, dropped):
        self.live.remove(job)

    def word(self, job, index):
        key = f"{job.prompt} {job.body.get('seed')} {index} {job.position}"
        return " " + random.Random(key).choice(WORDS)

    def logprob(self, job):
        return -1 / (2 + job.position)

    def finish_reason(self, job, index):
        return "length" if job.position == job.length - 1 else None

    async def pause(self, job):
        # Requests that are there to be dropped are slow, so that no drop comes too late.
        await asyncio.sleep(self.step_seconds if job.position < 32 else 0.05)
        await asyncio.sleep(0)

    async def metrics(self, request):
        lines = [f'{name}{{engine="0"}} {value}' for name, value in self.gauges().items()]
        lines.append("# TYPE vllm:generation_tokens_total counter")
        lines.append(f"vllm:generation_tokens_total {self.num_generated}")
        return web.Response(text="\n".join(lines) + "\n")

    async def complete(self, request):
        body = await request.json()
        job = Job(request.headers.get("X-Request-Id") or body["request_id"], body)
        self.admit(job)
        dropped = True
        try:
            response = await (
                self._stream(job, request) if body.get("stream") else self._whole(job)
            )
            dropped = False
            return response
        except ConnectionResetError:
            return web.Response()
        finally:
            self.release(job, dropped)

    async def _choices(self, job):
        while job.position < job.length and not job.aborted:
            await self.pause(job)
            for index in range(self.num_choices(job)):
                self.num_generated += 1
                yield (
                    index,
                    self.word(job, index),
                    self.logprob(job),
                    self.finish_reason(job, index),
                )
            job.position += 1

    async def _stream(self, job, request):
        response = await open_stream(request)
        async for index, word, logprob, reason in self._choices(job):
            choice = self._choice(job, "delta", index, word, [logprob], reason)
            await response.write(event({"choices": [choice]}))
        await response.write(event({"choices": [], "usage": self._usage(job)}) + DONE)
        return response

    async def _whole(self, job):
        _, words, logprobs, reasons = zip(*[step async for step in self._choices(job)], strict=True)
        choice = self._choice(job, "message", 0, "".join(words), logprobs, reasons[-1])
        return web.json_response({"choices": [choice], "usage": self._usage(job)})

    def _choice(self, job, chat_key, index, text, logprobs, reason):
        if "messages" in job.body:
            entries = [{"logprob": logprob} for logprob in logprobs]
            output = {chat_key: {"content": text}, "logprobs": {"content": entries}}
        else:
            output = {"text": text, "logprobs": {"token_logprobs": logprobs}}
        return {"index": index, "finish_reason": reason, **output}

    def _usage(self, job):
        generated = job.position * self.num_choices(job)
        return {"prompt_tokens": len(job.prompt.split()), "completion_tokens": generated}


class HangsOnSharedId(MockEngine):
    def admit(self, job):
        for other in self.namesakes(job):
            other.body["hangs"] = other.length < 100
        super().admit(job)

    async def pause(self, job):
        await (asyncio.sleep(HANG) if job.body.get("hangs") else super().pause(job))


class RefusesSharedIdInBody(MockEngine):
    def admit(self, job):
        if "request_id" in job.body and self.namesakes(job):
            raise web.HTTPBadRequest(text="duplicate id \x1b[31m")
        super().admit(job)


class MixesUpNamesakes(MockEngine):
    def admit(self, job):
        if namesakes := self.namesakes(job):
            job.body["copies"] = namesakes[0].body
        super().admit(job)

    def word(self, job, index):
        return super().word(Job(job.label, job.body.get("copies", job.body), job.position), index)


class AbortsNamesakes(MockEngine):
    def release(self, job, dropped):
        for other in self.namesakes(job):
            other.aborted |= dropped
        super().release(job, dropped)


class RemembersDroppedIds(MockEngine):
    taken = frozenset()

    def admit(self, job):
        if job.label in self.taken:
            raise web.HTTPBadRequest(text="id in use")
        super().admit(job)

    def release(self, job, dropped):
        if dropped and not self.namesakes(job):
            self.taken |= {job.label}
        super().release(job, dropped)


class EndsOnlyTheLastChoice(MockEngine):
    def finish_reason(self, job, index):
        return super().finish_reason(job, index) if index == self.num_choices(job) - 1 else None


class CacheChangesLogprobs(MockEngine):
    cached = frozenset()

    def logprob(self, job):
        return super().logprob(job) + 1e-7 * (job.prompt in self.cached)

    def release(self, job, dropped):
        self.cached |= {job.prompt}
        super().release(job, dropped)


class CrowdChangesText(MockEngine):
    def word(self, job, index):
        return " other" if len(self.live) > 1 and job.position == 9 else super().word(job, index)


class CrowdChangesSeededText(CrowdChangesText):
    def word(self, job, index):
        return (CrowdChangesText if "seed" in job.body else MockEngine).word(self, job, index)


class MixesUpNamesakesAndVaries(CrowdChangesText, MixesUpNamesakes):
    pass


class _CountsDrops(MockEngine):
    """Counts the dropped requests with several choices."""

    num_drops = 0

    def release(self, job, dropped):
        self.num_drops += dropped and self.num_choices(job) > 1
        super().release(job, dropped)

    def raised(self, name, amount):
        gauges = MockEngine.gauges(self)
        return gauges | {name: gauges[name] + amount}


class LeaksParentRecords(_CountsDrops):
    def gauges(self):
        return self.raised("tokenmill:live_requests", self.num_drops)


class LeaksBlocks(_CountsDrops):
    def gauges(self):
        return self.raised("vllm:kv_cache_usage_perc", self.num_drops / 1000)


class ReleasesTwice(_CountsDrops):
    def gauges(self):
        return self.raised("vllm:num_requests_running", -self.num_drops)


class DiesOfDrops(_CountsDrops):
    def admit(self, job):
        if self.num_drops:
            raise web.HTTPInternalServerError(text="the engine is dead")
        super().admit(job)


class UpdatesGaugesOnlyInSteps(MockEngine):
    num_running = 0

    async def pause(self, job):
        self.num_running = len(self.live)
        await super().pause(job)

    def release(self, job, dropped):
        super().release(job, dropped)
        if not dropped:
            self.num_running = len(self.live)

    def gauges(self):
        return super().gauges() | {"vllm:num_requests_running": self.num_running}


class IgnoresDisconnects(MockEngine):
    def release(self, job, dropped):
        self.num_generated += (job.length - job.position) * self.num_choices(job)
        super().release(job, dropped)


class MissesSomeDisconnects(_CountsDrops):
    def release(self, job, dropped):
        super().release(job, dropped)
        if self.num_drops % 2:
            self.num_generated += (job.length - job.position) * self.num_choices(job)


class GeneratesForEver(_CountsDrops):
    async def metrics(self, request):
        self.num_generated += self.num_drops
        return await super().metrics(request)


class TakesBackDroppedTokens(MockEngine):
    def release(self, job, dropped):
        if dropped and self.num_choices(job) > 1:
            self.num_generated = 0
        super().release(job, dropped)


class Bare(MockEngine):
    """Sound, but without metrics, logprobs or several choices."""

    metrics = MockServer.metrics

    def admit(self, job):
        if self.num_choices(job) > 1 or "logprobs" in job.body:
            raise web.HTTPBadRequest(text="unsupported")
        super().admit(job)


class GaugesAlwaysZero(MockEngine):
    def gauges(self):
        return dict.fromkeys(super().gauges(), 0)


class HasOtherClients(MockEngine):
    def gauges(self):
        return {name: value + 1 for name, value in super().gauges().items()}
