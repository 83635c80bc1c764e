"""How the text layer's CPU time grows with its input, and how long it holds the GIL at most."""

import argparse
import gc
import json
import resource
import threading
import time
from collections.abc import Callable
from typing import Any

from tokenmill.checkpoint.source import ModelSource
from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.dialect import Dialect
from tokenmill.text.grammar.schema.rules import WHITESPACE
from tokenmill.text.grammar.source import GrammarWriter
from tokenmill.text.tokenizer.detokenizer import Detokenizer
from tokenmill.text.tokenizer.tokenizer import Tokenizer

Work = Callable[[], object]
HI = {"role": "user", "content": "Hi"}


def tools(count: int) -> list[dict[str, Any]]:
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in "abcdefgh"}}
    functions = ({"name": f"f{index}", "parameters": schema} for index in range(count))
    return [{"type": "function", "function": function} for function in functions]


def call(arguments: str) -> dict[str, Any]:
    function = {"name": "f0", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}


def workloads(tokenizer: Tokenizer) -> dict[str, tuple[int, Callable[[int], Work]]]:
    """For each, its larger size and what prepares the work at a size."""
    dialect = Dialect(tokenizer)

    def chat(messages: list[Any], **options: Any) -> Work:
        return lambda: dialect.prepare([HI, *messages], **options)

    def parse(text: str, parser: str) -> Work:
        turn = Dialect(tokenizer, parser).prepare([HI], tools=tools(1))
        return lambda: turn.parse(text)

    def schema(value: dict[str, Any]) -> Work:
        return lambda: GrammarWriter({}, WHITESPACE).write("json", value, None, "", None)

    def detokenize(count: int) -> None:
        stops = ["a" * length + "b" for length in range(3840, 4096)]
        detokenizer, (letter,) = Detokenizer(tokenizer, [], stops), tokenizer.encode("a", False)
        for _ in range(count):
            detokenizer.push(letter)

    result = {"role": "tool", "tool_call_id": "a", "content": "x" * 100}
    system = {"role": "system", "content": "x" * 100}
    return {
        "characters of '1,'": (2**22, lambda n: lambda: tokenizer.encode("1," * (n // 2))),
        "tool results": (50_000, lambda n: chat([result] * n, tools=tools(1))),
        "system messages": (50_000, lambda n: chat([system] * n)),
        "past calls": (20_000, lambda n: chat([call('{"a": "b"}')] * n)),
        "arrays in arguments": (240_000, lambda n: chat([call(json.dumps({"a": [[]] * n}))])),
        "keys of a message": (240_000, lambda n: chat([HI | dict.fromkeys(map(str, range(n)), 0)])),
        "forced tools": (1_000, lambda n: chat([], tools=tools(n), tool_choice="required")),
        "values of an enum": (80_000, lambda n: schema({"type": "integer", "enum": [*range(n)]})),
        "false starts of a call": (100_000, lambda n: parse("a<tool_call>" * n, "hermes")),
        "braces before a call": (100_000, lambda n: parse("a{" * n, "llama3_json")),
        "tokens under long stops": (100_000, lambda n: lambda: detokenize(n)),
    }


def measure(work: Work) -> tuple[float, float]:
    """The CPU seconds of `work`, and the most of them that pass while another thread waits."""
    seconds: list[float] = []
    clock: list[int] = []
    done, seen = threading.Event(), threading.Event()

    def run() -> None:
        clock.append(time.pthread_getcpuclockid(threading.get_ident()))
        start = time.thread_time()
        try:
            work()
        except VLLMValidationError as error:
            print(f"  refused: {error}")
        finally:
            seconds.append(time.thread_time() - start)
            done.set()
        seen.wait()  # Its clock ends with the thread.

    gc.collect()
    worker = threading.Thread(target=run)
    worker.start()
    longest = last = 0.0
    while not done.is_set():
        done.wait(0.001)
        now = time.clock_gettime(clock[0]) if clock else 0.0
        longest, last = max(longest, now - last), now
    seen.set()
    worker.join()
    return seconds[0], longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = Tokenizer.load(ModelSource(parser.parse_args().model).folder())
    cases = workloads(tokenizer)
    gc.freeze()  # As the server does, so that a full collection skips the loaded modules.
    for name, (size, prepare) in cases.items():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        small = sum(measure(prepare(size // 10))[0] for _ in range(3)) / 3
        large, stall = measure(prepare(size))
        growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10
        print(
            f"{size:>9,} {name}: {large:.2f} s, {large / small:.1f} times a tenth of it; "
            f"longest stall {stall * 1e3:.0f} ms; peak memory +{growth} MiB"
        )


if __name__ == "__main__":
    main()
