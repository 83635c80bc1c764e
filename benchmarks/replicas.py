"""Measures what Ray Serve adds to a request and to a chunk, and what prefix affinity saves.

    python -m benchmarks.replicas [--model MODEL]

Run it from the repository's root, with the test extras installed.
docs/measurements.md has the figures.
"""

import argparse
import collections
import contextlib
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.live_server import server_process
from tests.support.real_models import SMOLLM2_135M

ONE_CORE = ("--threads", 1, "--no-speculation")  # So that each token is a chunk.
GREEDY = {"temperature": 0, "ignore_eos": True}
NUM_REQUESTS, NUM_STREAMS, NUM_CHUNKS = 200, 10, 64
NUM_CONVERSATIONS, NUM_TURNS, CONCURRENCY = 16, 4, 4
WORDS = ["river", "mill", "stone", "wheel", "grain", "water", "bread", "field", "wind", "door"]


@contextlib.contextmanager
def running(model, *flags):
    with server_process(model, *ONE_CORE, *flags) as server:
        try:
            for _ in range(20):
                time_request(server)
            yield server
        finally:
            server.process.terminate()
            server.exit_status()


def time_request(server):
    start = time.perf_counter()
    server.complete("Hello", max_tokens=1, **GREEDY).json()
    return time.perf_counter() - start


def time_stream(server):
    """Seconds to the first chunk, and for each later one on average."""
    start = time.perf_counter()
    call = server.complete("Hello", max_tokens=NUM_CHUNKS, stream=True, **GREEDY)
    arrivals = [time.perf_counter() for _ in iter(call.next_event, None)]
    call.close()
    return arrivals[0] - start, (arrivals[-1] - arrivals[0]) / (NUM_CHUNKS - 1)


def cpu_seconds(server):
    """So far, for the two processes that every chunk passes through, and for all of them."""
    command, seconds = psutil.Process(server.process.pid), collections.Counter()
    for process in (command, *command.children(recursive=True)):
        used, title = sum(process.cpu_times()[:2]), " ".join(process.cmdline())
        seconds.update({role: used for role in ("ProxyActor", "Ingress") if role in title})
        seconds["all"] += used
    return seconds


def compare_latency(single, fleet):
    """The servers take turns, so that the machine's drift affects both alike."""
    rows = collections.defaultdict(lambda: ([], []))
    for _ in range(NUM_REQUESTS):
        for column, server in enumerate((single, fleet)):
            rows["one-token request"][column].append(time_request(server))
    for _ in range(NUM_STREAMS):
        for column, server in enumerate((single, fleet)):
            before = cpu_seconds(server)
            first, gap = time_stream(server)
            used = cpu_seconds(server) - before
            rows["first chunk"][column].append(first)
            rows["each later chunk"][column].append(gap)
            for role in ("all", "ProxyActor", "Ingress"):
                rows[f"CPU per chunk, {role}"][column].append(used[role] / NUM_CHUNKS)
    print(f"{'median, in ms':28}{'single':>8}{'Ray':>8}{'added':>8}")
    for name, columns in rows.items():
        plain, on_ray = (1000 * statistics.median(column) for column in columns)
        print(f"{name:28}{plain:8.2f}{on_ray:8.2f}{on_ray - plain:8.2f}")


def converse(server):
    """Each conversation has its own system prompt, and in each round they speak in a new order."""
    rng = random.Random(0)

    def message(role, num_words):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=num_words))}

    def answer(messages):
        reply = server.chat(messages, max_tokens=8, **GREEDY).json()["choices"][0]["message"]
        messages.append({"role": "assistant", "content": reply["content"]})

    conversations = [[message("system", 300)] for _ in range(NUM_CONVERSATIONS)]
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        for _ in range(NUM_TURNS):
            rng.shuffle(conversations)
            for messages in conversations:
                messages.append(message("user", 20))
            list(pool.map(answer, conversations))


def report_hit_rate(name, server):
    def cache_totals():
        samples = server.samples()
        names = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
        return [sum(one.value for one in samples if one.name == name) for name in names]

    before, start = cache_totals(), time.perf_counter()
    converse(server)
    seconds = time.perf_counter() - start
    hits, queries = (now - then for now, then in zip(cache_totals(), before, strict=True))
    print(f"{name}: {hits / queries:.1%} of {queries:,.0f} prompt tokens cached, {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM2_135M)
    model = parser.parse_args().model
    with running(model) as single, running(model, "--replicas", 2) as fleet:
        compare_latency(single, fleet)
        report_hit_rate("One server", single)
        report_hit_rate("Two replicas with affinity", fleet)
    with running(model, "--replicas", 2, "--no-prefix-affinity") as fleet:
        report_hit_rate("Two replicas without", fleet)


if __name__ == "__main__":
    main()
