"""What structured output gets right and what it costs, on 40 extractions.

python benchmarks/structured.py [fields] [masks] [rate] [--model NAME] [--rounds N]

fields  How many fields equal those of extractions.jsonl, whose texts are model-labelled.
masks   The CPU time of a mask and of accepting a token, along the labelled answers.
rate    The batch with its schemas, against the same batch without them and with the same lengths.
        The prompts are cached, so nothing dilutes the cost. It fails if that is 10% or more.

It runs on 0.2.0 too.
"""

import argparse
import datetime
import json
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import pydantic

from tokenmill import LLM, SamplingParams
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammar.compiler import GrammarCompiler, compute_masks


class Person(pydantic.BaseModel):
    name: str
    age: int
    city: str


class Booking(pydantic.BaseModel):
    name: str
    date: datetime.date
    guests: int | None = None
    phone: str | None = None


class Product(pydantic.BaseModel):
    maker: str
    price: float
    in_stock: bool
    category: Literal["clothing", "electronics", "food", "furniture"]


class Order(pydantic.BaseModel):
    customer: str
    order_numbers: set[int]
    fruits: set[Literal["apple", "fig", "kiwi", "lime", "pear", "plum"]]


SCHEMAS = {kind.__name__: kind.model_json_schema() for kind in (Person, Booking, Product, Order)}
CASES = list(
    map(json.loads, Path(__file__).with_name("extractions.jsonl").read_text().splitlines())
)


def chats(names_keys: bool = True) -> list[list[dict[str, str]]]:
    def task(kind: str) -> str:
        keys = f" with the keys {', '.join(SCHEMAS[kind]['properties'])}" if names_keys else ""
        return f"Extract the {kind.lower()} from the text, as JSON{keys}."

    return [[{"role": "user", "content": f"{task(it['kind'])}\n\n{it['text']}"}] for it in CASES]


def constrained() -> list[SamplingParams]:
    formats = (StructuredOutputsParams(json=SCHEMAS[case["kind"]]) for case in CASES)
    return [SamplingParams(temperature=0, max_tokens=100, structured_outputs=it) for it in formats]


def is_same(found: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return isinstance(found, list) and sorted(found) == sorted(expected)
    return bool(found == expected)


def fields(llm: LLM) -> None:
    for names_keys in (True, False):
        right, total = Counter[str](), Counter[str]()
        outputs = llm.chat(chats(names_keys), constrained(), use_tqdm=False)
        for case, output in zip(CASES, outputs, strict=True):
            (choice,) = output.outputs
            found = json.loads(choice.text) if choice.finish_reason == "stop" else None
            for key, expected in case["fields"].items():
                right[case["kind"]] += found is not None and is_same(found.get(key), expected)
                total[case["kind"]] += 1
        kinds = ", ".join(f"{kind} {right[kind]}/{total[kind]}" for kind in total)
        prompt = "names the keys" if names_keys else "names no key"
        print(f"The prompt {prompt}: {right.total()} of {total.total()} fields right ({kinds})")


def masks(llm: LLM) -> None:
    tokenizer = llm.get_tokenizer()
    compiler = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    compiler.prepare()
    for kind, schema in SCHEMAS.items():
        compiler.compile(json=schema)  # The first may import a library.
        compiling = stepping = num_tokens = num_forbidden = 0.0
        for case in (cases := [case for case in CASES if case["kind"] == kind]):
            started = time.process_time()
            matcher = compiler.compile(json=schema)
            compiled = time.process_time()
            for token_id in tokenizer.encode(json.dumps(case["fields"]), add_special_tokens=False):
                compute_masks([matcher])
                num_tokens += 1
                if not matcher.accept(token_id):
                    num_forbidden += 1
                    break
            compiling += compiled - started
            stepping += time.process_time() - compiled
        print(
            f"{kind}: {1e3 * compiling / len(cases):.1f} ms to compile, "
            f"{1e6 * stepping / num_tokens:.0f} µs a token, {num_forbidden:.0f} answers forbidden"
        )


def rate(llm: LLM, num_rounds: int) -> bool:
    def seconds(params: list[SamplingParams]) -> float:
        started = time.perf_counter()
        llm.chat(chats(), params, use_tqdm=False)
        return time.perf_counter() - started

    outputs = llm.chat(chats(), constrained(), use_tqdm=False)
    lengths = [len(output.outputs[0].token_ids) for output in outputs]
    plain = [SamplingParams(temperature=0, max_tokens=it, ignore_eos=True) for it in lengths]
    rounds = [(seconds(plain), seconds(constrained())) for _ in range(num_rounds)]
    free, held = (sum(lengths) / statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"{free:.0f} tokens/s without schemas, {held:.0f} with: a cost of {1 - held / free:.1%}")
    return held > 0.9 * free


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["fields", "masks", "rate"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if unknown := set(args.parts) - {"fields", "masks", "rate"}:
        parser.error(f"there is no part called {unknown.pop()}")
    llm = LLM(args.model, max_model_len=512, **({"threads": args.threads} if args.threads else {}))
    if "fields" in args.parts:
        fields(llm)
    if "masks" in args.parts:
        masks(llm)
    if "rate" in args.parts and not rate(llm, args.rounds):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
