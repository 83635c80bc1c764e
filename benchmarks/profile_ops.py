"""Where a step's time goes, by kind of op.

python -m benchmarks.profile_ops --quantization int4 --shape 1x1@100 16x1@200 1x1024@0
"""

import argparse
import re
import time
from collections import Counter

from benchmarks.workloads import random_tokens
from tokenmill.checkpoint.source import ModelSource
from tokenmill.engine.step import Chunk, Draw, Sampling, Step
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.models import open_model
from tokenmill.models.ops import Linear, Logits, Op
from tokenmill.runner.runner import NativeRunner

SHAPE = re.compile(r"(\d+)x(\d+)@(\d+)(?:/(\d+))?")


def make_step(shape: str, runner: NativeRunner) -> Step:
    match = SHAPE.fullmatch(shape)
    if not match:
        raise SystemExit(f"{shape} is not SEQUENCESxROWS@CONTEXT or SEQUENCESxROWS@CONTEXT/SHARED")
    sequences, rows, context, shared = (int(group or 0) for group in match.groups())
    end, block_size = context + rows, runner.block_size
    common = shared // block_size
    own = -(-end // block_size) - common
    chunks = []
    for index in range(sequences):
        blocks = [*range(common), *range(common + index * own, common + (index + 1) * own)]
        draws = [Draw(end - 1, Sampling())]
        tables = runner.tables_for(blocks, index)
        chunks.append(Chunk(random_tokens(end), end, context, end, tables, draws))
    return Step(chunks)


def touch(runner: NativeRunner, step: Step) -> None:
    """Untouched memory is one page of zeros, which would be read far too quickly."""
    runner.run(make_step(f"1x{runner.block_size}@0", runner))
    blocks = {block for chunk in step.chunks for table in chunk.tables for block in table}
    runner.run(Step([], [(0, block) for block in blocks]))


def phase_names(op: Op) -> tuple[str, str]:
    if isinstance(op, Linear):
        return "prepare rows", op.parts[0].name.removesuffix(".weight").rpartition(".")[2]
    if isinstance(op, Logits):
        return "head", "sampling"
    return (type(op).__name__.lower(),) * 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each shape")
    parser.add_argument(
        "--shape",
        nargs="+",
        default=["1x1@96", "16x1@192", "16x1@560/512", "1x1024@0"],
        help="SEQUENCESxROWS@CONTEXT[/SHARED]",
    )
    args = parser.parse_args()

    model = open_model(ModelSource(args.model))
    program = model.record(model.max_positions)
    options = RunnerOptions(
        max_model_len=model.max_positions,
        shrink_context=True,
        quantization=args.quantization,
        dtype=args.dtype,
        threads=args.threads,
    )
    runner = load_runner(program, model.vocab_size, options)
    for shape in args.shape:
        step = make_step(shape, runner)
        touch(runner, step)
        runner.model.start_profile()
        steps, deadline = 0, time.perf_counter() + args.seconds
        while not steps or time.perf_counter() < deadline:
            runner.run(step)
            steps += 1
        totals: Counter[str] = Counter()
        for op, phases in zip(program.ops, runner.model.profile(), strict=True):
            for name, seconds in zip(phase_names(op), phases, strict=True):
                totals[name] += seconds * 1000 / steps  # type: ignore[assignment]
        parts = ", ".join(f"{name} {value:.2f}" for name, value in totals.items())
        print(f"{runner.weight_format} {shape}: {totals.total():.2f} ms = {parts}")


if __name__ == "__main__":
    main()
