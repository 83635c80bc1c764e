"""What a drafting head costs at published shapes, and what it would therefore gain.

python -m benchmarks.heads [MODEL ...] [--formats Q4_K_M Q8_0] [--threads N]

The weights are random, so nothing is accepted: the gain is calculated from the measured times and
from the share of three drafted tokens that llama.cpp reports as accepted. A model has only a few
layers here, and their time is scaled to its own number. Only the kernels are timed.
"""

import argparse
import contextlib
import random
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.head_models import MODELS
from tokenmill import EngineArgs
from tokenmill.engine.step import Chunk, Draw, Sampling, Step
from tokenmill.loading.load import load_runner
from tokenmill.loading.plan import plan
from tokenmill.models.ops import Logits
from tokenmill.runner.runner import NativeRunner

NUM_DRAFTED = 3
CONTEXT, PROMPT_ROWS = 512, 256
SCORED_IDS = 49152  # The 32,768 that are always scored, and 64 pages of rarer ones.


def load(path: Path, threads: int | None, speculation: bool) -> tuple[NativeRunner, int]:
    """Also returns where its Logits op is."""
    options = {"kv_cache_memory_bytes": 2**28, "skip_tokenizer_init": True, "threads": threads}
    planned = plan(EngineArgs(str(path), speculation=speculation, **options))
    assert isinstance(planned.program.ops[-1], Logits)
    # A screen would still be growing during these few steps.
    planned = planned.with_options(may_screen=False)
    runner = load_runner(planned.program, planned.model.vocab_size, planned.options)
    return runner, len(planned.program.ops) - 1


def rows_step(runner: NativeRunner, start: int, count: int, draws: bool = True) -> Step:
    """Drafted rows each save the recurrent state. New tokens go to other experts."""
    blocks, end = range(-(-(CONTEXT + 16) // runner.block_size)), start + count
    chunk = Chunk([0] * start + random.choices(range(509), k=count), 1, start, end, [])
    chunk.tables = runner.tables_for(blocks)
    if draws:
        chunk.draws = [Draw(position, Sampling()) for position in range(start, end)]
        if runner.cache_groups[-1].state_blocks:
            chunk.saves = [(start + n, runner.tables_for(blocks, n)[-1]) for n in range(1, count)]
        chunk.kept = runner.head and bytearray(count * runner.head.hidden_bytes)
    return Step([chunk])


def guess_step(runner: NativeRunner, num_ids: int) -> Step:
    (chunk,) = (step := rows_step(runner, CONTEXT, 1)).chunks
    chunk.hidden = np.random.default_rng().normal(size=len(chunk.kept) // 4).astype("f4").tobytes()
    chunk.draws = [Draw(CONTEXT, Sampling(num_logprobs=0))]
    chunk.vocabulary = [0, num_ids]
    return step


def measure(path: Path, threads: int | None, rounds: int, scale: float) -> dict[str, float]:
    """The seconds of each kind of step, as they would be with all the model's layers."""
    (plain, logits), (headed, _) = (load(path, threads, on) for on in (False, True))
    least: dict[str, np.ndarray] = {}  # For each op, over the rounds.

    def profile(name: str, runner: NativeRunner, step: Step) -> None:
        runner.model.start_profile()
        (runner.draft if step.chunks[0].hidden else runner.run)(step)
        seconds = np.sum(runner.model.profile(), axis=1)
        least[name] = np.minimum(least.get(name, seconds), seconds)

    with contextlib.closing(plain), contextlib.closing(headed):
        for runner in plain, headed:
            runner.run(rows_step(runner, 0, CONTEXT, draws=False))
        for _ in range(rounds):
            profile("plain", plain, rows_step(plain, CONTEXT, 1))
            for count in range(1, NUM_DRAFTED + 2):
                profile(str(count), headed, rows_step(headed, CONTEXT, count))
            profile("guess", headed, guess_step(headed, SCORED_IDS))
            profile("whole guess", headed, guess_step(headed, headed.vocab_size))
        for _ in range(max(1, rounds // 6)):
            profile("prompt", plain, rows_step(plain, 0, PROMPT_ROWS, draws=False))
            profile("cover", headed, rows_step(headed, 0, PROMPT_ROWS, draws=False))
    layers = {name: each[:logits].sum() for name, each in least.items()}
    rest = {name: each[logits:].sum() for name, each in least.items()}
    spared = least["cover"][:logits][least["prompt"][:logits] == 0].sum()  # In the last layer.
    prompt = layers["cover"] * scale - spared
    shares = {"skimming": rest["cover"] / prompt, "covering": (rest["cover"] + spared) / prompt}
    return {name: layers[name] * scale + rest[name] for name in least} | shares


def report(name: str, seconds: dict[str, float], accepted: tuple[float, float]) -> str:
    plain = seconds["plain"]
    rows = [seconds[str(count)] / plain for count in range(1, NUM_DRAFTED + 2)]
    guess, whole = seconds["guess"] / plain, seconds["whole guess"] / plain
    gains = [(1 + NUM_DRAFTED * each) / (rows[-1] + NUM_DRAFTED * guess) for each in accepted]
    cells = [
        name,
        f"{plain * 1e3:.0f} ms",
        ", ".join(f"{each:.2f}" for each in rows),
        f"{guess:.3f} ({whole:.3f})",
        f"{seconds['covering']:.1%} ({seconds['skimming']:.1%})",
        " to ".join(f"{each:.2f}" for each in gains),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--formats", nargs="+", choices=["Q4_K_M", "Q8_0"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    for name in set(args.models) - MODELS.keys():
        parser.error(f"no model is named {name}")

    print("| Model | A plain step | Steps for 1 to 4 rows | For a guess (over all ids) ", end="")
    print("| More for a prompt (skimmed) | Gain, calculated |\n" + "|---" * 6 + "|")
    for name in args.models or MODELS:
        model = MODELS[name]
        for form in args.formats or model.formats:
            with tempfile.TemporaryDirectory() as folder:
                path = model.write(Path(folder), form)
                seconds = measure(path, args.threads, args.rounds, model.scale)
            print(report(f"{name} {form}", seconds, model.accepted), flush=True)


if __name__ == "__main__":
    main()
