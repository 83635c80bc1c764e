"""The script that `trial.py` runs. It imports nothing of ours, so that it starts quickly."""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

MAX_CPU_SECONDS = 5
MAX_DATA_BYTES = 256 << 20
_MAX_STACK_BYTES = 4 << 20


def _stack_bytes() -> int:
    """Half of what the parent's threads have, so that whatever passes here has room to spare."""
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    of_a_thread = 2 << 20 if limit == resource.RLIM_INFINITY else limit  # As glibc chooses it.
    return min(of_a_thread // 2, _MAX_STACK_BYTES)


def _compile_within_limits(grammar: str) -> None:
    for kind, limit in (
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_DATA, MAX_DATA_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        _, ceiling = resource.getrlimit(kind)
        if ceiling == resource.RLIM_INFINITY or limit < ceiling:
            resource.setrlimit(kind, (limit, ceiling))
    threading.stack_size(_stack_bytes())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(LLMatcher.validate_grammar, grammar).result()


if __name__ == "__main__":
    _compile_within_limits(sys.stdin.buffer.read().decode())
