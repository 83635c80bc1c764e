"""Measures how `tokenmill serve` holds up, against servers that it starts on loopback.

    python -m benchmarks.soak [PART ...] [--model MODEL]

Run it from the repository's root, on Linux, with the test extras installed. The exit status is 1
if a part misses its target. docs/measurements.md has the figures.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import random
import statistics
import sys
import tempfile
import time

import aiohttp

from tests.support.http_client import CHAT, COMPLETIONS, wait_until
from tests.support.live_server import server_process
from tests.support.real_models import SMOLLM2_360M
from tests.support.tiny_model import make_tiny_llama

PART_SECONDS = 300  # A part that takes longer has hung.
LEDGER = ("tokenmill:live_requests", "tokenmill:live_sequences", "tokenmill:held_kv_blocks")
# An answer under this schema cannot end early, so it is as long as an unconstrained one.
LONG_LIST = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}


def chat_body(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "ignore_eos": True, **fields}


def random_ids(count, seed):
    return random.Random(seed).choices(range(100, 40_000), k=count)


async def chunks_of(response):
    response.raise_for_status()
    async for line in response.content:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise RuntimeError(chunk["error"])
            yield chunk
    raise RuntimeError("A stream was cut.")


async def texts_of(session, body):
    """Each choice's text, by index, from a chat that may be streamed."""
    async with session.post(CHAT, json=body) as response:
        if not body.get("stream"):
            response.raise_for_status()
            choices = (await response.json())["choices"]
            return {choice["index"]: choice["message"]["content"] for choice in choices}
        texts = {}
        async for chunk in chunks_of(response):
            (choice,) = chunk["choices"]
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["delta"]["content"]
        return texts


def idle_metrics(server):
    wait_until(lambda: not any(map(server.metrics().get, LEDGER)), "an empty ledger")
    return server.metrics()


async def churn(server, session):
    """10,000 requests, 32 at a time, under 8 ids. A third are dropped; the rest are checked."""
    rng = random.Random(0)
    bodies = [
        chat_body(f"Story {seed}. " * rng.randint(1, 12), n=rng.randint(1, 3), seed=seed)
        for seed in range(200)
    ]
    alone = [await texts_of(session, body | {"max_tokens": 4}) for body in bodies]
    num_wrong = 0

    async def send(numbers):
        nonlocal num_wrong
        for number in numbers:
            which = rng.randrange(len(bodies))
            naming = {"request_id": f"id-{number % 8}", "stream": rng.random() < 0.5}
            if number % 3:
                texts = await texts_of(session, bodies[which] | naming | {"max_tokens": 4})
                num_wrong += texts != alone[which]
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0, 0.1)):
                    await texts_of(session, bodies[which] | naming | {"max_tokens": 1000})

    async def memory_after(count):
        numbers = iter(range(count))
        await asyncio.gather(*(send(numbers) for _ in range(32)))
        return idle_metrics(server)["process_resident_memory_bytes"] / 2**20

    before = await memory_after(1_500)
    start = time.monotonic()
    after = await memory_after(10_000)
    growth = after / before - 1
    return num_wrong == 0 and growth < 0.02, (
        f"10,000 requests in {time.monotonic() - start:.0f} s, {num_wrong} wrong answers, ledger "
        f"zero; resident {before:.1f} MiB after warm-up, then {after:.1f} MiB ({growth:+.2%})"
    )


async def streams(server, session):
    """500 streams, none of which is read until all are open."""
    body = {"max_tokens": 6, "ignore_eos": True, "stream": True}
    start = time.monotonic()
    responses = await asyncio.gather(
        *(session.post(COMPLETIONS, json=body | {"prompt": random_ids(2, i)}) for i in range(500))
    )
    opened = time.monotonic()
    num_live = server.metrics()["tokenmill:live_requests"]
    probe = time.monotonic() - opened
    num_whole = 0
    for response in responses:
        async with response:
            chunks = [chunk async for chunk in chunks_of(response)]
        num_whole += chunks[-1]["choices"][0]["finish_reason"] == "length"
    idle_metrics(server)
    return num_live == num_whole == 500, (
        f"{num_live:.0f} live at once, opened in {opened - start:.1f} s; {num_whole} finished; "
        f"/metrics took {probe * 1000:.0f} ms meanwhile"
    )


async def decode_sixteen(server, session, **fields):
    """Tokens a second, and the share of the time outside the native step."""
    bodies = [chat_body("List some people.", seed=seed, **fields) for seed in range(16)]
    await texts_of(session, bodies[0] | {"max_tokens": 1})  # Caches the prompt and the grammar.
    before, start = idle_metrics(server), time.monotonic()
    await asyncio.gather(*(texts_of(session, body | {"max_tokens": 48}) for body in bodies))
    seconds, after = time.monotonic() - start, idle_metrics(server)
    tokens, inside, outside = (
        after[name] - before[name]
        for name in (
            "vllm:generation_tokens_total",
            "tokenmill:native_step_seconds_total",
            "tokenmill:step_gap_seconds_sum",
        )
    )
    return tokens / seconds, outside / (inside + outside)


async def overhead(server, session):
    """16 requests at once, in three ways that take turns. Medians of seven rounds."""
    ways = {
        "plain": {},
        "streamed": {"stream": True},
        "streamed under a schema": {"stream": True, "guided_json": LONG_LIST},
    }
    rounds = {name: [] for name in ways}
    for _, name in itertools.product(range(7), ways):
        rounds[name].append(await decode_sixteen(server, session, **ways[name]))
    rates, shares, figures = {}, {}, []
    for name, results in rounds.items():
        each_rate, each_share = zip(*results, strict=True)
        rates[name], shares[name] = statistics.median(each_rate), statistics.median(each_share)
        figures.append(
            f"{name}: {rates[name]:.0f} tokens/s ({min(each_rate):.0f} to {max(each_rate):.0f}), "
            f"{shares[name]:.2%} outside the native step"
        )
    schema_cost = 1 - rates["streamed under a schema"] / rates["streamed"]
    return shares["streamed"] < 0.05 and schema_cost < 0.1, "; ".join(figures)


async def idle(server, session):
    """CPU time over 10 s that follow a request."""
    await texts_of(session, chat_body("Hi", max_tokens=4))
    before = idle_metrics(server)["process_cpu_seconds_total"]
    await asyncio.sleep(10)
    share = (server.metrics()["process_cpu_seconds_total"] - before) / 10
    return share < 0.01, f"{share:.1%} of one core"


async def gap(server, session):
    """One stream's longest wait while a prompt of 2,000 new tokens is read."""
    long_prompt = {"prompt": random_ids(2000, "gap"), "max_tokens": 1}

    async def read_long_prompt():
        async with session.post(COMPLETIONS, json=long_prompt) as response:
            response.raise_for_status()

    body = chat_body("Tell me a story.", stream=True, max_tokens=2000, seed=0)
    async with session.post(CHAT, json=body) as response:
        chunks = chunks_of(response)
        for _ in range(10):
            await anext(chunks)
        reading, times = asyncio.create_task(read_long_prompt()), [time.monotonic()]
        while not reading.done():
            await anext(chunks)
            times.append(time.monotonic())
        await reading
    longest = max(later - earlier for earlier, later in itertools.pairwise(times))
    return longest < 0.5, f"{longest * 1000:.0f} ms; the prompt took {times[-1] - times[0]:.1f} s"


PARTS = {part.__name__: part for part in (churn, idle, gap, overhead, streams)}


async def measure(part, server):
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        asyncio.timeout(PART_SECONDS),
        aiohttp.ClientSession(server.url, connector=connector) as session,
    ):
        return await part(server, session)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default all")
    parser.add_argument("--model", default=SMOLLM2_360M)
    parser.add_argument("--churn-model", help="default: the tests' tiny random Llama")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")

    all_met = True
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server_for(is_churn):
            if not is_churn:
                return stack.enter_context(server_process(args.model, "--no-speculation"))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            # Memory is touched as the prefix cache fills, so warm-up must be able to fill it.
            flags = ("--max-model-len=2048", "--num-gpu-blocks-override=512")
            return stack.enter_context(
                server_process(args.churn_model or make_tiny_llama(folder), *flags)
            )

        for name in args.parts or PARTS:
            is_met, figures = asyncio.run(measure(PARTS[name], server_for(name == "churn")))
            print(f"{name:<9}{'ok' if is_met else 'MISSED':<7}{figures}", flush=True)
            all_met &= is_met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
