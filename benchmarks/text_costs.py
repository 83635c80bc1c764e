"""What the text layer adds to an engine step: detokenising, parsing and grammar masks."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable

from tokenmill.checkpoint.source import ModelSource
from tokenmill.text.dialect import Dialect
from tokenmill.text.grammar.compiler import GrammarCompiler, compute_masks
from tokenmill.text.grammar.matcher import Matcher
from tokenmill.text.tokenizer.detokenizer import Detokenizer
from tokenmill.text.tokenizer.tokenizer import Tokenizer

NUM_STREAMS = 16
PROSE = "The owl hunts at night, and by day it sleeps in the old barn behind the café. "
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "story": {"type": "string"},
        "tags": {"type": "array", "items": {"enum": ["wild", "tame"]}},
    },
    "required": ["name", "age", "story", "tags"],
    "additionalProperties": False,
}
VALUE = json.dumps(
    {"name": "Ada Byron", "age": 36, "story": PROSE * 2, "tags": ["wild", "tame"]},
    ensure_ascii=False,
)
COSTLY = [
    ("forced text", "start: /[ab]((c{1000}){1000}){1000}/", "a" + "c" * 100),
    ("a rule for each character", "start: character*\ncharacter: /./", PROSE),
    ("ambiguous", "start: text\ntext: text text | /./", PROSE * 10),
]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report_detokenizer(tokenizer: Tokenizer, num_stops: int, repeats: int) -> None:
    ids = tokenizer.encode(PROSE * repeats)
    rng = random.Random(0)
    stops = ["#" + "".join(rng.choices(PROSE, k=11)) for _ in range(num_stops)]

    def work() -> None:
        detokenizer = Detokenizer(tokenizer, [], stops)
        for token_id in ids:
            detokenizer.push(token_id)
            detokenizer.take()

    cost = statistics.median(seconds(work) for _ in range(5)) / len(ids)
    print(
        f"detokenise {len(ids):>6} tokens, {num_stops:>3} stop strings: {cost * 1e6:.1f} µs a token"
    )


def report_parser(tokenizer: Tokenizer) -> None:
    tools = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]
    turn = Dialect(tokenizer).prepare([{"role": "user", "content": "Hi"}], tools=tools)
    text = f'{PROSE}<tool_call>{{"name": "save", "arguments": {VALUE}}}</tool_call>' * 50
    chunks = [tokenizer.token_text(token_id) for token_id in tokenizer.encode(text)]
    parser = turn.new_parser()
    cost = seconds(lambda: [parser.feed(chunk) for chunk in chunks]) / len(chunks)
    print(f"parse tool calls: {cost * 1e6:.1f} µs a token")


def report_masks(name: str, new_matcher: Callable[[], Matcher], ids: list[int]) -> None:
    """Streams start at different steps, and one that ends is replaced by a fresh one."""
    matchers = [new_matcher() for _ in range(NUM_STREAMS)]
    positions = [-stream * len(ids) // NUM_STREAMS for stream in range(NUM_STREAMS)]

    def step() -> None:
        compute_masks(matchers)
        for stream, position in enumerate(positions):
            if position >= 0:
                assert matchers[stream].accept(ids[position]), matchers[stream].error
            positions[stream] += 1

    costs = []
    for _ in range(5 * len(ids)):
        costs.append(seconds(step))
        for stream, position in enumerate(positions):
            if position == len(ids):
                matchers[stream], positions[stream] = new_matcher(), 0
    costs = costs[len(ids) :]  # Until then, some streams had not started.
    print(
        f"masks for {NUM_STREAMS} streams, {name}: {statistics.mean(costs) * 1e3:.2f} ms a step, "
        f"99th percentile {statistics.quantiles(costs, n=100)[-1] * 1e3:.2f} ms"
    )


def report_slowest_mask(name: str, matcher: Matcher, ids: list[int]) -> None:
    costs = []
    for token_id in ids:
        costs.append(seconds(lambda: compute_masks([matcher])))
        if not matcher.accept(token_id):
            break
    print(f"slowest of {len(costs)} masks, {name}: {max(costs) * 1e3:.2f} ms ({matcher.error})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    tokenizer = Tokenizer.load(ModelSource(parser.parse_args().model).folder())
    for num_stops, repeats in ((0, 50), (4, 50), (4, 2000), (256, 50)):
        report_detokenizer(tokenizer, num_stops, repeats)
    report_parser(tokenizer)

    assert tokenizer.eos_token_id is not None
    compiler = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    print(f"index {len(tokenizer)} tokens, once: {seconds(compiler.prepare):.2f} s")
    cost = statistics.median(seconds(lambda: compiler.compile(json=SCHEMA)) for _ in range(9))
    print(f"compile a schema: {cost * 1e3:.2f} ms")
    value = tokenizer.encode(VALUE, add_special_tokens=False)
    thought = tokenizer.encode(f"{PROSE * 3}</think>\n\n", add_special_tokens=False)
    report_masks("schema", lambda: compiler.compile(json=SCHEMA), value)
    report_masks("any object", lambda: compiler.compile(json_object=True), value)
    report_masks(
        "thought, then schema",
        lambda: compiler.compile(json=SCHEMA, reasoning="started"),
        thought + value,
    )
    for name, constraint, text in COSTLY:
        ids = tokenizer.encode(text, add_special_tokens=False)
        report_slowest_mask(name, compiler.compile(grammar=constraint), ids)


if __name__ == "__main__":
    main()
