"""What drafts gain for one stream that extracts a record of eight fields, with no draft model.

    python -m benchmarks.records [--model NAME] [--quantization int8] [--rounds 1]

Two copies of the model answer each text of records.jsonl with speculation on and off, alternating
step by step. The figure is generated tokens a second, prefill aside. Tokens and logprobs must be
equal, or the run fails. The texts are model-written. No guess was tuned on them or their schemas.
"""

import argparse
import datetime
import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pydantic

from tokenmill import EngineArgs, LLMEngine, SamplingParams
from tokenmill.loading import LoadedModel, load_model
from tokenmill.sampling_params import RequestOutputKind, StructuredOutputsParams


class Invoice(pydantic.BaseModel):
    number: int
    seller: str
    buyer: str
    date: datetime.date
    description: str
    total: float
    currency: Literal["EUR", "GBP", "USD"]
    is_paid: bool


class Patient(pydantic.BaseModel):
    patient_name: str
    age: int
    doctor: str
    clinic: str
    diagnosis: str
    medicine: str
    dose_mg: int
    days: int


class Listing(pydantic.BaseModel):
    address: str
    city: str
    kind: Literal["apartment", "house", "studio"]
    bedrooms: int
    squareMetres: int
    monthlyRent: int
    contact: str
    phone: str


SCHEMAS = {kind.__name__: kind.model_json_schema() for kind in (Invoice, Patient, Listing)}
CASES = list(map(json.loads, Path(__file__).with_name("records.jsonl").read_text().splitlines()))


class Side:
    """One engine's answer to one text. It counts from the first step in which it only decodes."""

    def __init__(self, model: LoadedModel, args: EngineArgs, task: str, params: SamplingParams):
        self.engine = LLMEngine(args, model)
        self.answer: list[tuple[int, float]] = []
        prompt = self.engine.get_tokenizer().apply_chat_template(
            [{"role": "user", "content": task}], add_generation_prompt=True, tokenize=False
        )
        self.engine.add_request("0", prompt, params)
        self.totals = Counter[str]()
        while not self.answer:
            self.step()
        self.totals.clear()

    def step(self) -> None:
        started, num_before = time.perf_counter(), len(self.answer)
        outputs = self.engine.step()
        seconds = time.perf_counter() - started
        for (choice,) in (output.outputs for output in outputs):
            pairs = zip(choice.token_ids, choice.logprobs, strict=True)
            self.answer += ((token, scores[token].logprob) for token, scores in pairs)
        self.totals.update(seconds=seconds, steps=1, tokens=len(self.answer) - num_before)


def race(off: Side, on: Side) -> None:
    """Steps whichever is behind, so that both meet the same noise."""
    while sides := [side for side in (off, on) if side.engine.has_unfinished_requests()]:
        min(sides, key=lambda side: len(side.answer)).step()
    if off.answer != on.answer:
        raise SystemExit("Speculation changed an answer.")
    on.totals["drafted"] = on.engine.stats().counters.draft_tokens


def row(name: str, off: Counter[str], on: Counter[str]) -> str:
    without, with_drafts = (side["tokens"] / side["seconds"] for side in (off, on))
    return (
        f"| {name} | {without:.1f} | {with_drafts:.1f} | {with_drafts / without:.2f} "
        f"| {on['tokens'] / on['steps']:.2f} | {1 + on['drafted'] / on['steps']:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--draft-model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--no-keys", action="store_true", help="the prompt names no key")
    options = parser.parse_args()

    args = EngineArgs(
        options.model,
        quantization=options.quantization,
        threads=options.threads,
        max_model_len=1024,
        speculative_config=options.draft_model and {"model": options.draft_model},
    )
    models = [load_model(args), load_model(args)]
    print(f"{options.model}, {models[0].info.weight_format}, {models[0].info.target}")
    print("| Record | Off, tokens/s | On | Ratio | Tokens a step | Rows a step |")
    print("|---|---|---|---|---|---|")
    overall = [Counter[str](), Counter[str]()]
    for kind, schema in SCHEMAS.items():
        keys = "" if options.no_keys else f" with the keys {', '.join(schema['properties'])}"
        params = SamplingParams(
            temperature=options.temperature,
            seed=0,
            max_tokens=160,
            logprobs=0,
            structured_outputs=StructuredOutputsParams(json=schema),
            output_kind=RequestOutputKind.DELTA,
        )
        totals = [Counter[str](), Counter[str]()]
        for text in [case["text"] for case in CASES if case["kind"] == kind] * options.rounds:
            models.reverse()  # One copy may lie in faster memory.
            task = f"Extract the {kind.lower()} from the text, as JSON{keys}.\n\n{text}"
            sides = [
                Side(model, replace(args, speculation=drafts), task, params)
                for model, drafts in zip(models, (False, True), strict=True)
            ]
            race(*sides)
            for side, *sums in zip(sides, totals, overall, strict=True):
                for each in sums:
                    each.update(side.totals)
        print(row(kind, *totals), flush=True)
    print(row("All", *overall))


if __name__ == "__main__":
    main()
