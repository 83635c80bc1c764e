"""Measures what one request at the stated limits costs a server, and a stream beside it.

    python -m benchmarks.limits [CASE ...]

Run it from the repository's root, on Linux, with the test extras installed. A case is a limit, a
combination such as `echo+choices`, `scaling:LIMIT` or `crowd:NAME`. The default is each limit alone
and in pairs, then every scaling, and then every crowd. The exit status is 1 if a case misses its
target. docs/measurements.md has the method and the figures.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import socket
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks.crowds import CROWDS
from benchmarks.limit_cases import (
    CONTEXT,
    LIMITS,
    OF_POOLING,
    SCALABLE,
    STEADY,
    TRIPLES,
    all_cases,
    request_for,
)
from tests.support.http_client import Call, wait_until
from tests.support.live_server import server_process
from tests.support.real_models import MINILM, MS_MARCO_MINILM, SMOLLM2_135M

CAP_BYTES = 2 * 2**30
KV_CACHE_BYTES = 512 * 2**20
MAX_ADDED_MB = 400
MAX_WAIT_SECONDS = 0.25
MAX_CPU_RATIO = 12

RESTART_MB = 100  # A server that has kept this much is replaced, as it would burden later cases.
POLL_SECONDS = 0.1
PATIENCE_SECONDS = 600
# Sets the cap as `ulimit -d` would, so that an allocation past it fails.
CAPPED = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({CAP_BYTES}, {CAP_BYTES}))
from tokenmill.cli import main
sys.exit(main())
"""


class Subject:
    """A capped server, watched through /proc."""

    def __init__(self, stack):
        flags = ("--kv-cache-memory-bytes", KV_CACHE_BYTES, "--max-model-len", CONTEXT)
        models = (SMOLLM2_135M, MINILM, MS_MARCO_MINILM)
        updating = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        self.server = stack.enter_context(
            server_process(*models, *flags, "--enable-lora", launcher=("-c", CAPPED), env=updating)
        )
        self.pid = self.server.process.pid
        self._proc = Path(f"/proc/{self.pid}")
        self._engine_threads = [t for t in self._proc.glob("task/*") if t.name != str(self.pid)]
        cache, *_ = [
            each for each in self.server.samples() if each.name == "vllm:cache_config_info"
        ]
        self._block_bytes = KV_CACHE_BYTES // int(cache.labels["num_gpu_blocks"])
        self._kv_bytes = 0
        self._idle_bytes = _status_bytes(self._proc, "VmRSS")

    def take_peak_mb(self):
        """Since the last call: the peak above the idle server and its KV cache, children included.

        The cache counts at its size before that time, so an error is to the server's disadvantage.
        """
        peak = _status_bytes(self._proc, "VmHWM")
        (self._proc / "clear_refs").write_text("5")  # This resets the peak.
        for listing in self._proc.glob("task/*/children"):
            with contextlib.suppress(OSError, TypeError):  # The thread or its child has ended.
                for child in map(Path("/proc").joinpath, listing.read_text().split()):
                    if (child / "cmdline").read_bytes() != (self._proc / "cmdline").read_bytes():
                        peak += _status_bytes(child, "VmHWM")
        return (peak - self._idle_bytes - self._kv_bytes) / 1e6

    def count_requests(self):
        """Those in the engine. Also notes how much of the KV cache has been touched."""
        text = self.server.get("/metrics").body.decode()
        values = Counter()  # Summed over the models, of which only the first has a cache.
        for name, value in re.findall(r"^tokenmill:(\w+)\{.*\} (\S+)$", text, re.MULTILINE):
            values[name] += float(value)
        num_blocks = values["held_kv_blocks"] + values["cached_kv_blocks"]
        self._kv_bytes = max(self._kv_bytes, num_blocks * self._block_bytes)
        return values["live_requests"]

    def wait_until_idle(self):
        def is_idle():
            time.sleep(0.02)
            return self.server.get("/load").json()["server_load"] == 0

        wait_until(is_idle, "the server to be idle")
        self.count_requests()

    def cpu_seconds_outside_the_engine(self):
        whole = time.clock_gettime(~self.pid << 3 | 2)  # The id that clock_getcpuclockid gives.
        children = (self._proc / "stat").read_text().rpartition(")")[2].split()[13:15]
        engine = 0
        for thread in self._engine_threads:
            with contextlib.suppress(FileNotFoundError):  # It served only to load the model.
                engine += int((thread / "schedstat").read_text().split()[0]) / 1e9
        return whole + sum(map(int, children)) / os.sysconf("SC_CLK_TCK") - engine


def _status_bytes(proc, name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", (proc / "status").read_text())[1])


class Reader(threading.Thread):
    """Sends a request, and reads its reply without keeping it."""

    def __init__(self, server, path, body):
        super().__init__(daemon=True)
        self.status = self.refusal = None
        self.arrivals = []
        self._request = ("POST", path, body)
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE_SECONDS)
        self._connection.connect()
        self._socket = self._connection.sock
        self.start()

    def run(self):
        with contextlib.suppress(OSError, http.client.HTTPException):  # It was cut, or has died.
            response = Call(self._connection, *self._request).response
            if response.status != 200:
                self.refusal = json.loads(response.read())["error"]["message"]
            while response.read1(2**20):
                self.arrivals.append(time.monotonic())
            self.status = response.status

    def leave(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.join()
        self._connection.close()


def measure_limit(subject, case, cut_seconds):
    request = request_for(case)
    story = {"prompt": "Once upon a time", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    stream = Reader(subject.server, "/v1/completions", story | {"seed": 0})
    wait_until(lambda: len(stream.arrivals) >= 2, "the stream")
    subject.take_peak_mb()
    start, admitted, peak_mb = time.monotonic(), None, 0
    reader = Reader(subject.server, *request)
    is_cut = False
    while reader.is_alive() and not is_cut:
        reader.join(POLL_SECONDS)
        peak_mb = max(peak_mb, subject.take_peak_mb())
        is_under_way = subject.count_requests() > 1 or case == STEADY
        if is_under_way and case != TRIPLES[0]:  # That one's peak is its reply.
            admitted = admitted or time.monotonic()
        since = reader.arrivals[0] if reader.arrivals else admitted
        is_cut = reader.is_alive() and since is not None and time.monotonic() - since > cut_seconds
    reader.leave()
    end = time.monotonic()
    wait_until(lambda: stream.arrivals[-1] > end or not stream.is_alive(), "the stream")
    times = [each for each in stream.arrivals if each > start]
    wait = max(later - earlier for earlier, later in itertools.pairwise([start, *times]))
    has_lasted = stream.is_alive()
    stream.leave()
    subject.wait_until_idle()

    # A limit alone must be served. A product of limits may pass another one, and be refused.
    is_answered = is_cut or reader.status == 200 or (reader.status == 400 and "+" in case)
    is_met = is_answered and has_lasted and peak_mb < MAX_ADDED_MB and wait < MAX_WAIT_SECONDS
    ending = "cut short" if is_cut else f"{reader.status} {(reader.refusal or '')[:70]}"
    return is_met, f"{peak_mb:4.0f} MB {wait * 1000:5.0f} ms {end - start:5.1f} s  {ending}"


def measure_scaling(subject, case):
    def cost(scale, seed):
        request = request_for(case, scale * SCALABLE[case], seed)
        before = subject.cpu_seconds_outside_the_engine()
        reader = Reader(subject.server, *request)
        while reader.is_alive() and not (is_heavy and subject.count_requests()):
            reader.join(0.5)
        spent = subject.cpu_seconds_outside_the_engine() - before
        reader.leave()
        subject.wait_until_idle()
        assert reader.refusal is None, reader.refusal
        return spent

    is_heavy = "prompts" in case or "batch" in case or case in OF_POOLING  # Cut once queued.
    cost(0.01, 0)  # What is done only once must not make the small input look slow.
    small, large = min(cost(0.1, 1), cost(0.1, 2)), cost(1, 3)
    if large > MAX_CPU_RATIO * small:  # Both figures are then the better of two.
        large = min(large, cost(1, 4))
    figures = f"{large / small:4.1f} times: {small * 1000:.0f} and {large * 1000:.0f} ms of CPU"
    return large <= MAX_CPU_RATIO * small, figures


def main():
    crowds = {f"crowd:{name}": case for name, case in CROWDS.items()}
    cases = LIMITS | {name: case.__doc__ for name, case in crowds.items()}
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0],
        epilog="cases:\n" + "\n".join(f"  {name:<16}{what}" for name, what in cases.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument(
        "--cut-after",
        type=float,
        default=1.5,
        metavar="SECONDS",
        help="leave a request after this long in the engine, or in its reply (default: 1.5)",
    )
    args = parser.parse_args()
    scalings = [f"scaling:{name}" for name in SCALABLE]
    for case in args.cases:
        if not (set(case.split("+")) <= LIMITS.keys() or case in (*scalings, *crowds)):
            parser.error(f"there is no case {case}")

    missed, subject = [], None
    with contextlib.ExitStack() as stack:
        for case in args.cases or [*all_cases(), *scalings, *crowds]:
            if case in crowds:  # What it keeps is counted from a new server.
                stack.close()
                subject = None
            subject = subject or Subject(stack)
            try:
                if case in crowds:
                    is_met, figures = crowds[case](subject)
                elif case in scalings:
                    is_met, figures = measure_scaling(subject, case.removeprefix("scaling:"))
                else:
                    is_met, figures = measure_limit(subject, case, args.cut_after)
                subject.take_peak_mb()
                is_spent = subject.take_peak_mb() > RESTART_MB
            except (OSError, TypeError, AssertionError, http.client.HTTPException) as error:
                status = subject.server.process.poll()
                is_met, is_spent = False, True
                figures = repr(error) if status is None else f"the server died with {status}"
            print(f"{case:<24}{'ok' if is_met else 'MISSED':<7}{figures}", flush=True)
            missed += [] if is_met else [case]
            if is_spent:
                stack.close()
                subject = None
    print(f"Missed: {', '.join(missed)}" if missed else "Every target was met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
