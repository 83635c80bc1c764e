"""What n-gram speculation gains where an answer repeats its prompt, and what it costs elsewhere.

    python benchmarks/speculation.py [--model NAME] [--quantization int8] [--rounds 5] [WORKLOAD...]

One loaded model runs each workload with speculation on and off in turn. The figure is tokens a
second from the first token to the last. The two answers must be equal, or the run fails.
"""

import argparse
import statistics
from dataclasses import dataclass, replace

from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.loading import LoadedModel, load_model

CODE = '''def restock(shelves, orders, minimum=10):
    """Returns what to buy so that every shelf keeps its minimum."""
    needed = {}
    for order in orders:
        for name, count in order.items():
            needed[name] = needed.get(name, 0) + count
    purchases = []
    for name, count in sorted(needed.items()):
        left = shelves.get(name, 0) - count
        if left < minimum:
            purchases.append((name, minimum - left))
    return purchases
'''
NOTICE = (
    "The ferry to the north island leaves at a quarter past seven on weekdays and at nine on "
    "Sundays. Bicycles travel free, but their owners must lash them to the rail on the lower deck. "
    "In a strong westerly wind the crossing takes twenty minutes longer, and the cafe stays shut. "
    "Tickets bought on board cost two pounds more than those from the machine on the quay. "
    "Dogs are welcome if they are kept on a lead, and the last boat back sails at dusk."
)
QUESTIONS = [
    "Write a story about a lighthouse keeper who finds a map.",
    "Explain how vaccines train the immune system.",
    "What should I think about before I buy a used bicycle?",
    "Describe the causes of the French Revolution.",
]


@dataclass(frozen=True)
class Workload:
    prompts: list[str]
    temperature: float = 0.0
    opening: str = ""  # The answer's first words, which keep a small model to its task.


WORKLOADS = {
    "edit-code": Workload(
        [f"Rename `needed` to `demand` in this function.\n\n```python\n{CODE}```"],
        opening="```python\ndef",
    ),
    "quote": Workload([f"Repeat this notice word for word.\n\n{NOTICE}"], opening="The ferry"),
    "prose": Workload(QUESTIONS[:1]),
    "prose-sampled": Workload(QUESTIONS[1:2], temperature=0.8),
    "new-code": Workload(["Write a Python class for a queue with a size limit."], temperature=0.8),
    "two-streams": Workload(QUESTIONS[2:], temperature=0.8),
    "16-streams": Workload(QUESTIONS * 4, temperature=0.8),
}


def measure(model: LoadedModel, args: EngineArgs, workload: Workload, max_tokens: int):
    """Returns the tokens a second, the answers, and the engine's counters."""
    llm = LLM.from_engine_args(args, model)
    tokenizer = llm.get_tokenizer()
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        + workload.opening
        for prompt in workload.prompts
    ]
    params = SamplingParams(temperature=workload.temperature, top_p=0.95, max_tokens=max_tokens)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    answers = [output.outputs[0].token_ids for output in outputs]
    first = min(output.metrics.first_token_ts for output in outputs)
    last = max(output.metrics.last_token_ts for output in outputs)
    speed = sum(len(answer) - 1 for answer in answers) / (last - first)
    return speed, answers, llm.llm_engine.stats().counters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=112)
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(unknown)}")

    args = EngineArgs(options.model, quantization=options.quantization)
    model = load_model(args)
    print(f"{options.model}, {model.info.weight_format}, {model.info.target}, medians")
    print("| Workload | Off, tokens/s | On | Ratio | Range | Drafted | Kept |")
    print("|---|---|---|---|---|---|---|")
    for name in options.workloads or WORKLOADS:
        speeds, answers, counters = {True: [], False: []}, {}, {}
        for round_ in range(options.rounds):
            for on in (True, False) if round_ % 2 else (False, True):
                speed, answers[on], counters[on] = measure(
                    model, replace(args, speculation=on), WORKLOADS[name], options.max_tokens
                )
                speeds[on].append(speed)
            if answers[True] != answers[False]:
                raise SystemExit(f"Speculation changed an answer of {name}.")
        ratios = [on / off for on, off in zip(speeds[True], speeds[False], strict=True)]
        print(
            f"| {name} | {statistics.median(speeds[False]):.1f} "
            f"| {statistics.median(speeds[True]):.1f} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {counters[True].draft_tokens} | {counters[True].accepted_draft_tokens} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
