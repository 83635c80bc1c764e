"""Compiles a large grammar in a process of its own, to see whether that is safe.

llguidance recurses along chains of rules or references, so a long chain overflows the stack and
ends the process. Some large grammars also compile for minutes. Neither can be caught or
interrupted from Python. This file is the child's script too, so it imports nothing of ours.
"""

import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher

MAX_CPU_SECONDS = 5
_MAX_WALL_SECONDS = 60
_MAX_DATA_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # Threads usually have 8 MiB, so whatever passes has room to spare.


def survives(grammar: str) -> bool:
    """An invalid grammar survives: the real compilation reports what is wrong with it."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__],
            input=grammar.encode(),
            capture_output=True,
            timeout=_MAX_WALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    if child.returncode > 0:
        raise RuntimeError(f"The grammar check could not run: {child.stderr.decode()}")
    return child.returncode == 0  # Negative for a signal.


def _compile_within_limits(grammar: str) -> None:
    for kind, limit in (
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_DATA, _MAX_DATA_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        _, ceiling = resource.getrlimit(kind)
        if ceiling == resource.RLIM_INFINITY or limit < ceiling:
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=(grammar,)).start()


if __name__ == "__main__":
    _compile_within_limits(sys.stdin.buffer.read().decode())
