"""Measures a chat stream's waits while another model of the same server embeds 10,000 texts.

    python -m benchmarks.beside_embedding

Run it from the repository's root, with the test extras installed. The exit status is 1 if the
stream ever waits 250 ms. docs/measurements.md has the method and the figures.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import time
from pathlib import Path

from benchmarks.limits import MAX_WAIT_SECONDS, Reader
from tests.support.http_client import CHAT, wait_until
from tests.support.live_server import server_process
from tests.support.real_models import MINILM, SMOLLM2_135M

STORY = {
    "messages": [{"role": "user", "content": "Tell a long story about a mill."}],
    "max_tokens": 8000,
    "ignore_eos": True,
    "seed": 0,
    "stream": True,
}
ALONE_SECONDS = 2


def passages(count, num_words):
    words, rng = Path(__file__).with_name("english.txt").read_text().split(), random.Random(0)
    starts = (rng.randrange(len(words) - 2 * num_words) for _ in range(count))
    return [
        " ".join(words[at : at + rng.randint(num_words // 2, num_words * 3 // 2)]) for at in starts
    ]


def embed(server, texts, batch_size):
    """When it began and ended. Bodies are made first and replies not parsed, to spare the cores."""
    batches = (texts[start : start + batch_size] for start in range(0, len(texts), batch_size))
    bodies = [json.dumps({"input": batch}).encode() for batch in batches]
    start = time.monotonic()
    for body in bodies:
        reader = Reader(server, "/v1/embeddings", body)
        reader.join()
        assert reader.status == 200, reader.refusal
    return start, time.monotonic()


def waits_ms(stream, start, end):
    pairs = itertools.pairwise(stream.arrivals)
    return [1000 * (later - earlier) for earlier, later in pairs if later > start and earlier < end]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chat", default=SMOLLM2_135M)
    parser.add_argument("--embedder", default=MINILM)
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument("--words", type=int, default=40, help="in a text, on average")
    parser.add_argument("--batch-size", type=int, default=10_000, help="texts in a request")
    args = parser.parse_args()
    texts = passages(args.texts, args.words)

    with server_process(args.chat, args.embedder, "--no-speculation") as server:
        sample = texts[: len(texts) // 10]
        start, end = embed(server, sample, args.batch_size)
        print(f"The embedder alone: {len(sample) / (end - start):.0f} texts a second")
        stream = Reader(server, CHAT, STORY)
        wait_until(lambda: len(stream.arrivals) > 2, "the stream")
        start = time.monotonic()
        time.sleep(ALONE_SECONDS)
        alone = waits_ms(stream, start, time.monotonic())
        print(f"The stream alone: a median wait of {statistics.median(alone):.0f} ms")
        start, end = embed(server, texts, args.batch_size)
        wait_until(lambda: stream.arrivals[-1] > end or not stream.is_alive(), "the stream")
        assert stream.is_alive(), "The stream ended before the texts did."
        stream.leave()
    waits = waits_ms(stream, start, end)
    print(
        f"Together: {len(texts) / (end - start):.0f} texts a second for {end - start:.0f} s. "
        f"Of {len(waits)} waits, the median is {statistics.median(waits):.0f} ms, the 99th "
        f"percentile {statistics.quantiles(waits, n=100)[-1]:.0f} and the longest {max(waits):.0f}."
    )
    return 0 if max(waits) < 1000 * MAX_WAIT_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
