"""What the engine adds to the kernels, through AsyncLLM with every token streamed.

    python benchmarks/engine_overhead.py [--model NAME] [--quantization int4]

Prints the share of decoding time spent between native calls, the longest wait of a running stream
while a long prompt arrives, and the CPU time of an idle engine.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import time

from tokenmill import AsyncEngineArgs, AsyncLLM, SamplingParams
from tokenmill.sampling_params import RequestOutputKind, StructuredOutputsParams

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
PEOPLE = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": 20})


class Steps(list):
    on_step = list.append

    def on_finish(self, record) -> None:
        pass


def stream(llm: AsyncLLM, num_prompt_tokens: int, max_tokens: int | None, constraint=None):
    prompt = random.choices(range(100, llm.model_config.vocab_size), k=num_prompt_tokens)
    params = SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=constraint is None,
        output_kind=RequestOutputKind.DELTA,
        structured_outputs=constraint,
    )
    return llm.generate(prompt, params, "benchmark")


async def read(outputs) -> list[float]:
    return [time.monotonic() async for _ in outputs]


async def report_gaps(llm: AsyncLLM, steps: Steps, num_streams: int, constraint=None) -> None:
    steps.clear()
    await asyncio.gather(*(read(stream(llm, 32, 96, constraint)) for _ in range(num_streams)))
    decoding = [step for step in steps if len(step.inter_token_latencies) == num_streams]
    inside = statistics.mean(step.run_seconds for step in decoding)
    outside = statistics.mean(step.gap_seconds for step in decoding)
    print(
        f"{num_streams:2} streams{' of JSON' if constraint else ''}: {inside * 1e3:.1f} ms a step, "
        f"{outside * 1e6:.0f} us between steps ({outside / (inside + outside):.1%})"
    )


async def report_longest_wait(llm: AsyncLLM, num_prompt_tokens: int) -> None:
    running = stream(llm, 32, None)
    await anext(running)
    reading = asyncio.create_task(read(running))
    await read(stream(llm, num_prompt_tokens, 1))
    await llm.abort("benchmark")
    longest = max(later - earlier for earlier, later in itertools.pairwise(await reading))
    print(f"longest wait beside a prompt of {num_prompt_tokens} tokens: {longest * 1e3:.0f} ms")


async def report_idle_cpu(seconds: float) -> None:
    started = time.process_time()
    await asyncio.sleep(seconds)
    print(f"idle: {(time.process_time() - started) / seconds:.2%} of a core")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    options = parser.parse_args()
    random.seed(0)

    llm = AsyncLLM(
        AsyncEngineArgs(options.model, quantization=options.quantization, speculation=False)
    )
    llm.add_observer(steps := Steps())
    print(f"{options.model}, {llm.info.weight_format}, {llm.info.target}")
    for num_streams in (1, 16):
        await report_gaps(llm, steps, num_streams)
    await report_gaps(llm, steps, 16, PEOPLE)
    await report_longest_wait(llm, 2000)
    await report_idle_cpu(1.0)


if __name__ == "__main__":
    asyncio.run(main())
