"""One stream's speed with and without the screen of the output matrix, in alternating rounds.

python -m benchmarks.screen [--model NAME] [--quantization int8] [--drafts]

It fails if an answer differs. The first row is timed while the screen is being made.
"""

import argparse
import os
import time
from statistics import median
from unittest.mock import patch

from tests.support.real_models import GRANITE_350M
from tokenmill import LLM, SamplingParams

QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "Explain why the sky is blue.",
)
DRAWS = {
    "greedy": {"temperature": 0},
    "top-k 20": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "top-k 64": {"temperature": 1, "top_k": 64, "top_p": 0.95},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE_350M)
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--first-tokens", type=int, default=520, help="twice that for Q6_K")
    parser.add_argument("--drafts", action="store_true", help="leave speculation on")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    def load(switch: str) -> LLM:
        with patch.dict(os.environ, TOKENMILL_SCREEN=switch):
            return LLM(
                args.model,
                quantization=args.quantization,
                threads=args.threads,
                max_model_len=512,
                speculation=args.drafts,
            )

    sides = load("0"), load("1")

    def speeds(draw: dict[str, float], seed: int) -> list[float]:
        chat = [{"role": "user", "content": QUESTIONS[seed % len(QUESTIONS)]}]
        params = SamplingParams(**draw, seed=seed, max_tokens=args.tokens)
        answers, found = set(), []
        for llm in sides:
            llm.chat(chat, SamplingParams(max_tokens=1, logprobs=0), use_tqdm=False)  # Caches it.
            started = clock()
            tokens = llm.chat(chat, params, use_tqdm=False)[0].outputs[0].token_ids
            found.append(len(tokens) / (clock() - started))
            answers.add(tuple(tokens))
        if len(answers) > 1:
            raise SystemExit(f"The screen changed the answer with {draw} and seed {seed}.")
        return found

    def report(name: str, rounds: list[list[float]]) -> None:
        plain, screened = map(median, zip(*rounds, strict=True))
        ratios = [on / off for off, on in rounds]
        print(f"| {name} | {plain:.1f} | {screened:.1f} | {median(ratios):.2f}", end=" ")
        print(f"| {' '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)

    print("| Draw | Tokens a second | With the screen | Ratio | In each round |")
    print("|---|---|---|---|---|")
    first = range(-(-args.first_tokens // args.tokens))
    report("greedy, at first", [speeds(DRAWS["greedy"], seed) for seed in first])
    for name, draw in DRAWS.items():
        report(name, [speeds(draw, seed) for seed in range(args.rounds)])


if __name__ == "__main__":
    main()
