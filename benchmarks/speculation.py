"""What speculation gains, from n-grams and with --draft-model, and what it costs where it misses.

    python benchmarks/speculation.py [--model NAME] [--quantization int8] [--rounds 4] [WORKLOAD...]

Two copies of the model run each workload with speculation on and off, alternating step by step.
The figure is generated tokens a second, prefill aside. The answers must be equal, or the run fails.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, replace

from tokenmill import EngineArgs, LLMEngine, SamplingParams
from tokenmill.loading import LoadedModel, load_model
from tokenmill.sampling_params import RequestOutputKind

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
LOG = " ".join(
    f"On day {day} the barge brought {day * 37 % 90 + 3} crates and took {day * 53 % 70} away."
    for day in range(1, 130)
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
    "more-prose": Workload(QUESTIONS[3:]),
    "code": Workload(["Write a Python function that merges two sorted lists, with a docstring."]),
    "prose-sampled": Workload(QUESTIONS[1:2], temperature=0.8),
    "new-code": Workload(["Write a Python class for a queue with a size limit."], temperature=0.8),
    "long-log": Workload([LOG], temperature=0.8, opening="On day 130"),  # Drafts often miss.
    "two-streams": Workload(QUESTIONS[2:], temperature=0.8),
    "16-streams": Workload(QUESTIONS * 4, temperature=0.8),
}


class Side:
    """One engine's run of a workload. Steps count from the first in which it only decodes."""

    def __init__(self, model: LoadedModel, args: EngineArgs, workload: Workload, max_tokens: int):
        self.engine = LLMEngine(args, model)
        self.answers = {}
        self.num_tokens = 0
        self.seconds = 0.0
        params = SamplingParams(
            temperature=workload.temperature,
            top_p=0.95,
            max_tokens=max_tokens,
            output_kind=RequestOutputKind.DELTA,
        )
        for index, prompt in enumerate(workload.prompts):
            text = self.engine.get_tokenizer().apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
            self.engine.add_request(str(index), text + workload.opening, params)
        while len(self.answers) < len(workload.prompts):
            self.step()
        self.num_tokens, self.seconds = 0, 0.0

    def step(self) -> None:
        started = time.perf_counter()
        outputs = self.engine.step()
        self.seconds += time.perf_counter() - started
        for output in outputs:
            self.answers.setdefault(output.request_id, []).extend(output.outputs[0].token_ids)
            self.num_tokens += len(output.outputs[0].token_ids)


def race(off: Side, on: Side) -> tuple[float, float]:
    """Steps whichever is behind, so that both meet the same noise. Returns their speeds."""
    while sides := [side for side in (off, on) if side.engine.has_unfinished_requests()]:
        min(sides, key=lambda side: side.num_tokens).step()
    if off.answers != on.answers:
        raise SystemExit("Speculation changed an answer.")
    return off.num_tokens / off.seconds, on.num_tokens / on.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--draft-model")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=112)
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(unknown)}")

    args = EngineArgs(options.model, quantization=options.quantization)
    if options.draft_model:
        args = replace(args, speculative_config={"model": options.draft_model})
    models = [load_model(args), load_model(args)]
    print(f"{options.model}, {models[0].info.weight_format}, {models[0].info.target}")
    print("| Workload | Off, tokens/s | On | Ratio | Range | Drafted | Kept |")
    print("|---|---|---|---|---|---|---|")
    for name in options.workloads or WORKLOADS:
        speeds = []
        for _ in range(options.rounds):
            models.reverse()  # One copy may lie in faster memory.
            off, on = (
                Side(model, replace(args, speculation=drafts), WORKLOADS[name], options.max_tokens)
                for model, drafts in zip(models, (False, True), strict=True)
            )
            speeds.append(race(off, on))
        without, with_drafts = map(statistics.mean, zip(*speeds, strict=True))
        ratios = [fast / plain for plain, fast in speeds]
        counters = on.engine.stats().counters
        print(
            f"| {name} | {without:.1f} | {with_drafts:.1f} | {with_drafts / without:.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {counters.draft_tokens} | {counters.accepted_draft_tokens} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
