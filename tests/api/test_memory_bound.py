"""`AsyncLLM` bounds the memory of its open requests without a server."""

import asyncio
import platform
import subprocess
import sys

import pytest

from tests.api.helpers import PATIENCE, greedy, in_a_loop, last, random_ids
from tokenmill.exceptions import EngineDeadError, QueueFullError, VLLMValidationError

UNDER_A_ULIMIT = """
import resource
from tokenmill.api.memory import MemoryBound

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
assert 2**27 <= MemoryBound().limit < 2**28
"""

FREED_ON_A_THREAD = """
import concurrent.futures, pathlib, time
from tokenmill.api import heap, memory

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1])

def leave_holes():
    return [b"x" * size for _ in range(1000) for size in (100_000, 1000)][1::2]

heap._INTERVAL_SECONDS, before = 0.01, resident()
with concurrent.futures.ThreadPoolExecutor() as pool:
    kept = pool.submit(leave_holes).result()
grown = resident() - before
assert grown > 1000
with memory.request_account(memory.MemoryBound(1)) as account:
    account.charge(1)
while resident() - before > grown / 2:
    time.sleep(0.01)
"""


@in_a_loop
async def test_a_call_past_the_bound_is_refused_until_another_ends(make_async_llm):
    llm = make_async_llm(max_open_request_bytes="1M")
    await llm.pause_generation()
    prompts = [{"prompt_token_ids": random_ids(20, seed)} for seed in range(80)]
    streams = await llm.open_many(prompts, greedy(1), "first")
    with pytest.raises(QueueFullError, match="max_open_request_bytes"):
        await llm.open_many(prompts, greedy(1), "second")
    await llm.resume_generation()
    outputs = [await last(stream) for stream in streams]
    assert outputs[0].prompt_token_ids == prompts[0]["prompt_token_ids"]
    assert llm.memory.num_bytes == 0
    assert len(await llm.open_many(prompts, greedy(1), "second")) == 80


@in_a_loop
async def test_all_is_given_back_however_a_call_ends(make_async_llm):
    llm = make_async_llm()
    await llm.pause_generation()
    with pytest.raises(VLLMValidationError):
        await llm.open([10**6], greedy(), "refused")
    cancelled = asyncio.create_task(llm.open("Hi " * 1000, greedy(), "cancelled"))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    del cancelled
    closed, dropped, aborted, failed = [await llm.open("Hi", greedy(), id_) for id_ in "abcd"]
    each = llm.memory.num_bytes / 4
    closed.close()
    del dropped
    await llm.abort("c")
    assert (await last(aborted)).finished
    assert llm.memory.num_bytes == each > 0
    llm.shutdown()
    with pytest.raises(EngineDeadError):
        await last(failed)
    assert llm.memory.num_bytes == 0


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_default_follows_the_memory_that_the_process_may_use():
    subprocess.run([sys.executable, "-c", UNDER_A_ULIMIT], check=True, timeout=PATIENCE)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Its arenas keep what is freed.")
def test_what_a_worker_has_freed_goes_back_to_the_system_after_a_request():
    subprocess.run([sys.executable, "-c", FREED_ON_A_THREAD], check=True, timeout=PATIENCE)
