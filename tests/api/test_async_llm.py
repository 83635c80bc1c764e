"""AsyncLLM over real asyncio. Steps are let through one at a time, so nothing depends on timing."""

import asyncio
import contextlib
import dataclasses
import gc
import threading
import weakref

import pytest

from tests.api.helpers import (
    PATIENCE,
    Wrapped,
    answer,
    greedy,
    in_a_loop,
    invalid,
    last,
    random_ids,
    read,
    until,
)
from tokenmill import AsyncEngineArgs, AsyncLLM, SamplingParams, TokensPrompt
from tokenmill.api.stream import MergedStreams
from tokenmill.api.workers import Lane
from tokenmill.engine.records import Ledger
from tokenmill.exceptions import EngineDeadError, QueueFullError
from tokenmill.sampling_params import RequestOutputKind, StructuredOutputsParams

DELTA, FINAL_ONLY = RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY


class Gated(Wrapped):
    """Each step waits for a permit, until the gate is opened."""

    def __init__(self, runner, **replaced):
        super().__init__(runner, **replaced)
        self.failure = None
        self.num_arrived = self._num_permitted = 0
        self._changed = threading.Condition()

    def run(self, step):
        with self._changed:
            self.num_arrived += 1
            assert self._changed.wait_for(lambda: self._num_permitted >= self.num_arrived, PATIENCE)
        if self.failure:
            raise self.failure
        return super().run(step)

    def permit(self, count):
        with self._changed:
            self._num_permitted += count
            self._changed.notify()

    def open(self):
        self.permit(10**9)

    async def step_until(self, condition):
        """Returns with the next step held at the gate."""
        while True:
            await until(lambda: self.num_arrived > self._num_permitted)
            await asyncio.sleep(0)  # Lets in what was delivered just before.
            if condition():
                return
            self.permit(1)


def endless(**fields):
    return SamplingParams(max_tokens=None, ignore_eos=True, **fields)


@pytest.fixture
def start(tiny_loaded):
    """start(...) gives an AsyncLLM on the shared tiny model, and its closed gate."""
    with contextlib.ExitStack() as stack:

        def start(limits=None, **options):
            gate = Gated(tiny_loaded.runner, **limits or {})
            args = AsyncEngineArgs(tiny_loaded.config.model, **{"speculation": False} | options)
            llm = AsyncLLM(args, dataclasses.replace(tiny_loaded, runner=gate))
            stack.callback(llm.shutdown)
            stack.callback(gate.open)
            return llm, gate

        yield start


@pytest.fixture
def llm(start):
    llm, gate = start(speculation=True)
    gate.open()
    return llm


@in_a_loop
async def test_requests_with_one_id_each_get_their_whole_answer(start):
    llm, gate = start()
    params = greedy(1024, min_tokens=1024, logprobs=0, output_kind=FINAL_ONLY)
    first = asyncio.create_task(last(llm.generate("Tell me a long story:", params, "twin")))
    await gate.step_until(lambda: llm.stats().counters.generation_tokens > 20)
    gate.open()
    both = await asyncio.gather(first, last(llm.generate("Tell me a long story:", params, "twin")))
    assert [len(output.outputs[0].token_ids) for output in both] == [1024, 1024]
    assert answer(both[0]) == answer(both[1]) and both[1].request_id == "twin"
    assert llm.ledger() == Ledger()


@in_a_loop
async def test_a_crowd_under_one_id_gets_the_answers_it_would_get_alone(llm):
    def ask(seed):
        params = SamplingParams(seed=seed, n=1 + seed % 2, logprobs=1, output_kind=FINAL_ONLY)
        return last(llm.generate(random_ids(100, seed % 5), params, "same"))

    together = await asyncio.gather(*map(ask, range(30)))
    await llm.reset_prefix_cache()
    assert llm.stats().cached_blocks == 0
    assert [answer(each) for each in together] == [answer(await ask(seed)) for seed in range(30)]


@in_a_loop
async def test_closing_a_stream_spares_its_namesake(start):
    llm, gate = start()
    dropped, kept = await llm.open_many(["Rivers:", "Metals:"], greedy(30, ignore_eos=True), "twin")
    await gate.step_until(lambda: llm.stats().counters.generation_tokens > 4)
    dropped.close()
    dropped.close()
    gate.open()
    assert (await last(dropped)).outputs[0].finish_reason == "abort"
    assert len((await last(kept)).outputs[0].token_ids) == 30


PHASES = {  # How far the request of three choices has come, beside one of a single choice.
    "queued": lambda stats: stats.running == 1 and stats.waiting == 3,
    "in prefill": lambda stats: stats.running == 2 and stats.waiting == 2,
    "decoding": lambda stats: stats.running == 4 and stats.counters.steps > 12,
    "preempted": lambda stats: stats.counters.preemptions and stats.waiting,
    "a choice finished": lambda stats: stats.counters.forks and stats.running == 3,
}


class Consumer:
    """Reads a request on a task of its own, and leaves in the way that it is told to."""

    def __init__(self, llm, prompt, params, way):
        self.outputs = []
        self._llm, self._way = llm, way
        self._leaving = asyncio.Event()
        self.task = asyncio.create_task(getattr(self, f"_by_{way}")(prompt, params))

    async def leave(self):
        self._leaving.set()
        if self._way == "abort":
            self._aborting = asyncio.create_task(self._llm.abort("victim"))
        elif self._way == "cancel":
            self.task.cancel()
        for _ in range(10):  # A dropped generator is closed by a task that the loop makes.
            await asyncio.sleep(0)

    async def _by_abort(self, prompt, params):
        self.outputs = await read(self._llm.generate(prompt, params, "victim"))

    _by_cancel = _by_abort

    async def _by_break(self, prompt, params):
        async for _ in self._llm.generate(prompt, params, "victim"):
            await self._leaving.wait()
            break

    async def _by_aclose(self, prompt, params):
        self._generator = self._llm.generate(prompt, params, "victim")
        await anext(self._generator)
        await self._leaving.wait()
        await self._generator.aclose()

    async def _by_close(self, prompt, params):
        with await self._llm.open(prompt, params, "victim") as self._stream:
            await self._leaving.wait()

    async def _by_dropping(self, prompt, params):
        stream = await self._llm.open(prompt, params, "victim")
        await self._leaving.wait()
        del stream


@pytest.mark.parametrize(
    ("phase", "way"),
    [
        (phase, way)
        for phase in PHASES
        for way in ("abort", "cancel", "close", "dropping", "break", "aclose")
        if way not in ("break", "aclose") or phase not in ("queued", "in prefill")  # No output yet.
    ],
)
@in_a_loop
async def test_a_request_stops_within_a_step_however_its_consumer_leaves(start, phase, way):
    prompt, params = random_ids(100), endless(n=3, seed=4, output_kind=DELTA)
    llm, gate = start(
        {"max_rows": 16, "num_blocks": 14}, max_num_seqs=3 if phase == "queued" else 4
    )
    if phase == "a choice finished":
        gate.permit(9)
        probe = SamplingParams(seed=5, max_tokens=3, output_kind=FINAL_ONLY)
        params.stop_token_ids = (
            (await last(llm.generate(prompt, probe, ""))).outputs[0].token_ids[2:]
        )
    neighbour = await llm.open("Beside", greedy(100, ignore_eos=True), "neighbour")
    consumer = Consumer(llm, prompt, params, way)
    await until(lambda: llm.ledger().requests == 2)
    await gate.step_until(lambda: PHASES[phase](llm.stats()))

    await consumer.leave()
    steps = llm.stats().counters.steps
    await gate.step_until(lambda: llm.stats().counters.steps > steps)
    assert llm.ledger()[:2] == (1, 1)
    gate.open()
    assert len((await last(neighbour)).outputs[0].token_ids) == 100
    assert llm.ledger() == Ledger()
    with contextlib.suppress(asyncio.CancelledError):
        await consumer.task
    if way == "abort":
        *_, ending = consumer.outputs
        reasons = [
            c.finish_reason for each in consumer.outputs for c in each.outputs if c.finished()
        ]
        expected = ["stop" if phase == "a choice finished" else "abort", "abort", "abort"]
        assert reasons == expected and ending.finished
        assert [c.finish_reason for c in ending.outputs].count("abort") == expected.count("abort")


@in_a_loop
async def test_abort_ends_every_request_with_the_id_and_returns_when_they_are_gone(llm):
    streams = [await llm.open("Hi", endless(n=2, output_kind=FINAL_ONLY), id_) for id_ in "aabc"]
    await llm.abort(["a", "b", "unknown"])
    assert llm.ledger()[:2] == (1, 2)
    await llm.abort("c")
    assert llm.ledger() == Ledger()
    for stream in streams:
        (output,) = await read(stream)
        assert [(c.index, c.finish_reason) for c in output.outputs] == [(0, "abort"), (1, "abort")]
    assert (await last(llm.generate("Hi", greedy(), "a"))).outputs[0].finish_reason == "length"


@in_a_loop
async def test_a_request_that_is_still_being_tokenised_can_be_aborted_or_cancelled(llm):
    aborted, cancelled = (
        asyncio.create_task(last(llm.generate("Hi", endless(), id_))) for id_ in "ab"
    )
    await asyncio.sleep(0)
    cancelled.cancel()
    await llm.abort("a")
    assert (await aborted).outputs[0].finish_reason == "abort"
    assert llm.ledger() == Ledger() and llm.stats().counters.steps == 0


@in_a_loop
async def test_a_generator_that_never_starts_holds_nothing(llm):
    generator = llm.generate("Hi", endless(), "idle")
    await last(llm.generate("Hi", greedy(), "other"))
    assert llm.ledger() == Ledger() and llm.stats().counters.ended_requests == 1
    await generator.aclose()


@in_a_loop
async def test_ended_requests_are_freed_without_the_garbage_collector(llm):
    gc.disable()
    try:
        streams = [await llm.open("Hi", params, "a") for params in (greedy(), endless(n=3))]
        references = [weakref.ref(stream._collector.request) for stream in streams]
        await read(streams[0])
        streams.clear()
        await until(lambda: not any(reference() for reference in references))
    finally:
        gc.enable()


@in_a_loop
async def test_every_kind_of_output_tells_the_same_story(start):
    llm, gate = start()
    params = SamplingParams(n=2, seed=1, max_tokens=12, logprobs=1, prompt_logprobs=0, stop="zzzz")
    kinds = [dataclasses.replace(params, output_kind=kind) for kind in RequestOutputKind]
    streams = await llm.open_many([random_ids(20)] * 3, kinds, "kinds")
    reading = asyncio.gather(*map(read, streams))
    await gate.step_until(lambda: llm.stats().counters.generation_tokens > 50)
    gate.open()
    cumulative, deltas, (final,) = await reading

    assert answer(cumulative[-1]) == answer(final)
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [len(output.outputs[0].token_ids) for output in cumulative[:4]] == [1, 2, 3, 4]
    assert [each.prompt_logprobs for each in deltas[:2]] == [final.prompt_logprobs, None]
    for whole in final.outputs:
        parts = [c for output in deltas for c in output.outputs if c.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [entry for part in parts for entry in part.logprobs] == whole.logprobs
        assert parts[-1].cumulative_logprob == whole.cumulative_logprob


@in_a_loop
async def test_a_slow_reader_gets_one_merged_delta(llm):
    stream = await llm.open("Hi", greedy(50, ignore_eos=True, output_kind=DELTA), "slow")
    await last(llm.generate("Hi", greedy(300, ignore_eos=True), "longer"))
    (output,) = await read(stream)
    assert len(output.outputs[0].token_ids) == 50 and output.finished


@pytest.mark.parametrize(("kind", "expected"), [(DELTA, 20), (FINAL_ONLY, 1)])
@in_a_loop
async def test_the_loop_is_woken_once_a_step_at_most(start, kind, expected):
    llm, gate = start()
    streams = await llm.open_many([[5]] * 16, greedy(20, ignore_eos=True, output_kind=kind), "a")
    loop, wakes = asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    loop.call_soon_threadsafe = lambda *call: wakes.append(None) or wake(*call)
    gate.open()
    await asyncio.gather(*map(read, streams))
    del loop.call_soon_threadsafe
    assert len(wakes) == expected


@in_a_loop
async def test_a_bad_request_raises_in_its_own_caller_and_queues_none_of_its_prompts(llm):
    alone = await last(llm.generate("Good", greedy(40, logprobs=1), "id"))
    good = await llm.open("Good", greedy(40, logprobs=1), "id")
    with invalid("prompt", "empty"):
        await llm.open_many(["hi", ""], endless(), "id")
    with invalid("logit_bias"):
        await last(llm.generate("Hi", SamplingParams(logit_bias={99999999: 1}), "id"))
    with invalid("regex"):
        await llm.open("Hi", endless(structured_outputs=StructuredOutputsParams(regex="[a-")), "id")
    with invalid("request_id"):
        await llm.open("Hi", endless(), None)
    assert answer(await last(good)) == answer(alone)
    assert llm.ledger() == Ledger()


@in_a_loop
async def test_a_prompt_can_be_scored_with_no_token_generated(llm):
    output = await last(
        await llm.open(random_ids(9), greedy(prompt_logprobs=1), "", score_only=True)
    )
    assert len(output.prompt_logprobs) == 9
    assert [(c.token_ids, c.text, c.finish_reason) for c in output.outputs] == [([], "", "length")]


@in_a_loop
async def test_compiling_grammars_holds_up_no_other_request(llm, tiny_loaded, monkeypatch):
    release, compile_grammar = threading.Event(), tiny_loaded.grammars.compile

    def slow(**constraint):
        assert release.wait(PATIENCE)
        return compile_grammar(**constraint)

    monkeypatch.setattr(tiny_loaded.grammars, "compile", slow)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    waiting = asyncio.gather(*(last(llm.generate("Hi", params, "slow")) for _ in range(40)))
    try:
        await asyncio.sleep(0)
        assert (await last(llm.generate("Hi", greedy(), "plain"))).finished
    finally:
        release.set()
    assert {output.outputs[0].text for output in await waiting} == {"yes"}


@in_a_loop
async def test_bulky_prompts_hold_up_no_other_request_and_are_not_read_for_nobody(
    llm, tokenizer, monkeypatch
):
    release, encode, threads = threading.Event(), tokenizer.encode, []

    def slow(text, add_special_tokens):
        if text != "Hi":
            threads.append(threading.current_thread())
            assert release.wait(PATIENCE)
        return encode("Hi", add_special_tokens)

    monkeypatch.setattr(tokenizer, "encode", slow)
    prompts = ["word " * 1000] * 100
    bulky = [asyncio.create_task(llm.open_many(prompts, greedy(), "bulky")) for _ in range(40)]
    try:
        await until(lambda: len(threads) >= 2)
        assert (await last(llm.generate("Hi", greedy(), "plain"))).finished
        for task in bulky:
            task.cancel()
        await asyncio.wait(bulky)
        assert llm.stats().waiting == llm.stats().preparing == 2  # Until they really stop.
    finally:
        release.set()
    await until(lambda: not llm.stats().preparing)
    assert len(threads) == 2


@in_a_loop
async def test_a_full_queue_refuses_at_once_and_takes_more_when_there_is_room(start):
    llm, gate = start(max_num_seqs=1, max_num_queued_reqs=2)
    streams = await llm.open_many(["a", "b"], endless(), "again")
    with pytest.raises(QueueFullError):
        await llm.open_many(["c", "d"], endless(), "again")
    streams.append(await llm.open("c", endless(), "again"))
    assert llm.ledger()[:2] == (3, 3)
    with invalid("prompt", "at most 3 prompts"):
        await llm.open_many(["a"] * 4, endless(), "never")
    streams.pop().close()
    await gate.step_until(lambda: llm.ledger().requests == 2)
    streams.append(await llm.open("c", endless(), "again"))


@in_a_loop
async def test_requests_that_are_still_being_prepared_fill_the_queue_too(start):
    llm, _ = start(max_num_seqs=1, max_num_queued_reqs=1)
    opening = [asyncio.create_task(llm.open("Hi", endless(), "id")) for _ in range(3)]
    await asyncio.sleep(0)
    assert [task.done() for task in opening] == [False, False, True]
    assert isinstance(opening.pop().exception(), QueueFullError)
    assert len(await asyncio.gather(*opening)) == llm.ledger().requests == 2


@in_a_loop
async def test_params_and_prompts_may_be_changed_once_a_request_has_begun(llm):
    def fresh():
        params = SamplingParams(seed=1, logit_bias={5: 1.0}, output_kind=FINAL_ONLY)
        return TokensPrompt(prompt_token_ids=[5, 6, 7]), params

    expected = answer(await last(llm.generate(*fresh(), "id")))
    release = threading.Event()
    busy = [llm.workers.run(Lane.PLAIN, release.wait, PATIENCE) for _ in range(100)]
    busy = asyncio.gather(*busy)
    prompt, params = fresh()
    reading = asyncio.create_task(last(llm.generate(prompt, params, "id")))
    await asyncio.sleep(0)
    params.seed, params.logit_bias[5], prompt["prompt_token_ids"][0] = 2, 100, 9
    release.set()
    assert answer(await reading) == expected
    await busy


@in_a_loop
async def test_a_bad_id_does_not_break_anothers_abort(llm):
    bad = asyncio.create_task(llm.open("Hi", greedy(), ["a list"]))
    await asyncio.sleep(0)
    await llm.abort("other")
    with invalid("request_id"):
        await bad
    with invalid("prompts"):
        await llm.open_many("One prompt, not one for each letter", greedy(), "id")


@pytest.mark.parametrize(
    ("mode", "reason"), [("keep", None), ("wait", "length"), ("abort", "abort")]
)
@in_a_loop
async def test_a_pause_stops_all_computing_until_it_is_lifted(start, mode, reason):
    llm, gate = start()
    params = greedy(20, ignore_eos=True)
    early = await llm.open("Hi", params, "early")
    await gate.step_until(lambda: llm.stats().counters.steps == 2)
    pausing = asyncio.create_task(llm.pause_generation(mode=mode))
    await asyncio.sleep(0)
    gate.open()
    await pausing
    assert await llm.is_paused() and llm.stats().cached_blocks == 0
    assert (await anext(early)).outputs[0].finish_reason == reason

    steps = llm.stats().counters.steps
    late = await llm.open("Hi", params, "late")
    for _ in range(3):
        await llm.abort("other")  # A running engine would take a step between two of these.
    assert llm.stats().counters.steps == steps
    await llm.resume_generation()
    whole = await last(late)
    assert len(whole.outputs[0].token_ids) == 20 and not await llm.is_paused()
    if mode == "keep":
        assert answer(await last(early)) == answer(whole)


@in_a_loop
async def test_a_step_that_raises_fails_every_request_and_the_health_check(start, caplog):
    llm, gate = start(max_num_seqs=1)
    running, queued = await llm.open_many(["a", "b"], endless(output_kind=DELTA), "id")
    await gate.step_until(lambda: llm.stats().counters.steps == 2)
    in_the_inbox = await llm.open("c", endless(), "id")
    aborting = asyncio.create_task(llm.abort("other"))
    await llm.check_health()
    gate.failure = RuntimeError("no pages")
    gate.open()
    await llm.wait_stopped()

    assert len((await anext(running)).outputs[0].token_ids) == 2
    for failing in (*map(read, (running, queued, in_the_inbox)), llm.check_health()):
        with pytest.raises(EngineDeadError, match="no pages"):
            await failing
    with pytest.raises(EngineDeadError):
        await llm.open("d", greedy(), "id")
    await aborting
    assert (llm.errored, llm.is_running, llm.is_stopped) == (True, False, True)
    assert llm.ledger() == Ledger() and "no pages" in caplog.text


@in_a_loop
async def test_merged_streams_tell_of_a_failure_that_came_behind_an_unread_output(start):
    llm, gate = start()
    merged = MergedStreams([await llm.open("a", endless(output_kind=DELTA), "id")])
    await gate.step_until(lambda: llm.stats().counters.steps == 2)
    gate.failure = RuntimeError("no pages")
    gate.open()
    await llm.wait_stopped()

    _, output = await merged.next_output()
    assert len(output.outputs[0].token_ids) == 2
    with pytest.raises(EngineDeadError, match="no pages"):
        await asyncio.wait_for(merged.next_output(), PATIENCE)


@in_a_loop
async def test_shutdown_ends_open_streams_and_is_no_failure(llm):
    stream = await llm.open("Hi", endless(n=100), "id")
    llm.shutdown()
    llm.shutdown()
    with pytest.raises(EngineDeadError, match="shut down"):
        await read(stream)
    await llm.abort("id")
    assert (llm.errored, llm.is_stopped, llm.ledger()) == (False, True, Ledger())


def test_one_engine_serves_one_loop_after_another_and_drops_what_a_closed_loop_left(start):
    llm, gate = start()
    left = asyncio.run(llm.open("Hi", endless(), "left"))
    gate.open()
    output = asyncio.run(last(llm.generate("Hi", greedy(20, ignore_eos=True), "next")))
    assert output.finished and llm.ledger() == Ledger()
    assert llm.stats().counters.generation_tokens < 30
    left.close()


@in_a_loop
async def test_an_engine_lives_as_long_as_its_streams_and_no_longer(tiny_folder):
    before = set(threading.enumerate())
    stream = await AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_folder)).open(
        "Hi", greedy(), "id"
    )
    (thread,) = (each for each in set(threading.enumerate()) - before if "engine" in each.name)
    gc.collect()
    assert (await last(stream)).outputs[0].finish_reason == "length"
    del stream
    await until(lambda: not thread.is_alive())
