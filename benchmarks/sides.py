"""The engines under comparison, each a process that stays loaded and runs a workload when asked."""

import contextlib
import http.client
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.peers import ik_speed
from benchmarks.workloads import Workload
from tests.support.live_server import server_process

# Runs the named workload, and gives tokens a second for each of its columns.
Side = Callable[[str], dict[str, float]]
Start = contextlib.AbstractContextManager[Side]


class Pairing(NamedTuple):
    quantization: str | None
    llama_format: str


PAIRINGS = {
    "16-bit": Pairing(None, "F16"),
    "int8": Pairing("int8", "Q8_0"),
    "int4": Pairing("int4", "Q4_0"),
}


def pairing(name: str) -> Pairing:
    """An own format, a file such as `Q8_0`, or the one made of the other: `int8@Q8_0`."""
    quantization, _, file = name.rpartition("@")
    return PAIRINGS.get(name) or Pairing(quantization or None, file)


def quantization_flags(quantization: str | None) -> list[str]:
    return ["--quantization", quantization] if quantization else []


@contextlib.contextmanager
def tokenmill_side(model: str, quantization: str | None, *flags: object) -> Iterator[Side]:
    """`tokenmill serve` over HTTP. Speculation is off: small models loop on random prompts."""
    flags += ("--no-speculation", *quantization_flags(quantization))
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with server_process(model, *flags, env=env) as server, ThreadPoolExecutor(16) as pool:

        def complete(prompts: list[list[int]], workload: Workload) -> None:
            list(pool.map(lambda prompt: _post(server.port, prompt, workload), prompts))

        def run(name: str) -> dict[str, float]:
            # Later rounds then use the first one's memory again, as the peers use their own cache.
            _call(server.port, "/reset_prefix_cache", {})
            return workloads.measure(name, complete)

        workloads.warm_up(complete)
        yield run


def _call(port: int, path: str, body: dict) -> dict:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as link:
        link.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = link.getresponse()
        if response.status != 200:
            raise RuntimeError(f"tokenmill refused {path}: {response.read().decode()}")
        return json.loads(response.read())


def _post(port: int, prompt: list[int], w: Workload) -> None:
    body = {"prompt": prompt, "max_tokens": w.output, "ignore_eos": True, "n": w.n}
    body |= {"temperature": w.temperature, "top_p": w.top_p}
    reply = _call(port, "/v1/completions", body)
    usage = reply.get("usage", {})
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (
        len(prompt),
        w.output * w.n,
    ):
        raise RuntimeError(f"tokenmill did other work than it was asked to: {reply}")


@contextlib.contextmanager
def ik_side(
    program: Path, file: Path, threads: int, settings: list[str], shallow: Path | None
) -> Iterator[Side]:
    yield ik_speed.IkBench(program, file, threads, settings, shallow).measure


@contextlib.contextmanager
def difference_side(deep: Start, shallow: Start) -> Iterator[Side]:
    with deep as run_deep, shallow as run_shallow:
        yield lambda name: workloads.difference(run_deep(name), run_shallow(name))


@contextlib.contextmanager
def peer_side(python: str, module: str, *words: object) -> Iterator[Side]:
    command = [python, "-m", f"benchmarks.peers.{module}", *map(str, words)]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as process,
    ):

        def read_line() -> str:
            if line := process.stdout.readline():
                return line
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")

        def run(name: str) -> dict[str, float]:
            print(name, file=process.stdin, flush=True)
            return json.loads(read_line())

        try:
            read_line()
            yield run
        finally:
            process.kill()
