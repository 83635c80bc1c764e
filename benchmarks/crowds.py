"""Many requests at once, or one after another, for benchmarks/limits.py.

Each case returns whether it met its target, and its figures.
"""

import contextlib
import json
import random
import tempfile
import time

from benchmarks.limit_cases import CONTEXT
from tests.support.http_client import COMPLETIONS, wait_until
from tests.support.tiny_model import TINY_CONFIG, write_adapter
from tokenmill.server.limits import MAX_BODY_TOKEN_IDS

MAX_KEPT_MB = 100
SETTLE_SECONDS = 5  # The server gives memory back within a moment of its requests' end.
_SMOLLM2_135M_SHAPE = TINY_CONFIG | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def ids(subject):
    """26 completions of two million token ids each, which wait"""
    rng = random.Random(0)
    count = MAX_BODY_TOKEN_IDS // CONTEXT
    prompts = [rng.choices(range(1000, 10_000), k=CONTEXT - 1) for _ in range(count)]
    body = json.dumps({"prompt": prompts, "max_tokens": 1, "stream": True}).encode()
    calls = []
    for _ in range(26):
        calls.append(subject.server.post(COMPLETIONS, body))
        assert calls[-1].status in (200, 503), calls[-1].body
    return _beside(subject, calls, sum(call.status == 200 for call in calls))


def bodies(subject):
    """70 clients that each send all but the last byte of 16 MB"""
    body, calls = b" " * 16_000_000, []
    for _ in range(70):
        calls.append(subject.server.post(COMPLETIONS, body, {"Content-Length": len(body) + 1}))
    time.sleep(0.5)
    return _beside(subject, calls, subject.server.get("/load").json()["server_load"])


def adapters(subject):
    """an adapter of 74 MiB that is replaced 15 times"""
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(folder, rank=64, config=_SMOLLM2_135M_SHAPE)
        fields = {"lora_name": "tuned", "lora_path": folder, "load_inplace": True}
        for _ in range(16):
            assert subject.server.post("/v1/load_lora_adapter", fields).body.startswith(b"Success")
            subject.server.complete("Hi", model="tuned", max_tokens=1).json()
    peak = subject.take_peak_mb()
    loaded = _kept_mb(subject)
    assert subject.server.post("/v1/unload_lora_adapter", fields).body.startswith(b"Success")
    kept = _kept_mb(subject)
    figures = f"{peak:4.0f} MB at most, {loaded:.0f} MB with the last one, {kept:.0f} MB kept"
    return max(kept, loaded - 78) < MAX_KEPT_MB, figures


def grammars(subject):
    """twelve slow grammars, and then a choice of two words"""

    def slow(number):
        regex = "|".join(f"w{number}x{index}" for index in range(60_000))
        return subject.server.complete("Hi", max_tokens=1, structured_outputs={"regex": regex})

    calls = [slow(number) for number in range(12)]
    wait_until(lambda: _gauge(subject, "preparing_requests") >= 10, "the grammars")
    subject.server.complete("Hi", max_tokens=1, structured_outputs={"choice": ["y", "n"]}).json()
    num_passed = _gauge(subject, "preparing_requests")
    peak = subject.take_peak_mb()
    for call in calls:
        call.close()
    subject.wait_until_idle()
    return num_passed >= 8, f"{peak:4.0f} MB at most; it passed {num_passed:.0f} of the 12"


CROWDS = {case.__name__: case for case in (ids, bodies, adapters, grammars)}


def _beside(subject, calls, num_admitted):
    """While those calls are open, a small request must be served. Then they leave."""
    with contextlib.ExitStack() as stack:
        for call in calls:
            stack.callback(call.close)
        status = subject.server.complete("Hi", max_tokens=1, priority=-1).status
        held, limit = (_gauge(subject, f"{max_}open_request_bytes") for max_ in ("", "max_"))
        peak = subject.take_peak_mb()
    kept = _kept_mb(subject)
    is_met = status == 200 and num_admitted and held <= limit and kept < MAX_KEPT_MB
    return is_met and not _gauge(subject, "open_request_bytes"), (
        f"{peak:4.0f} MB at most, {kept:.0f} MB kept; {num_admitted} admitted hold "
        f"{held / 1e6:.0f} of {limit / 1e6:.0f} MB; a small request got {status}"
    )


def _gauge(subject, name):
    return sum(each.value for each in subject.server.samples() if each.name == f"tokenmill:{name}")


def _kept_mb(subject):
    subject.wait_until_idle()
    time.sleep(SETTLE_SECONDS)
    subject.take_peak_mb()
    return subject.take_peak_mb()
