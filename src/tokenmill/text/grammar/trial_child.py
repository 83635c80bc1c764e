"""The script that `trial.py` runs. It imports nothing of ours, so that it starts quickly."""

import json
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

MAX_CPU_SECONDS = 5
MAX_DATA_BYTES = 256 << 20
_MAX_STACK_BYTES = 4 << 20


def _stack_bytes() -> int:
    """Half of what the parent's threads have, so that whatever passes here has room to spare."""
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    of_a_thread = 2 << 20 if limit == resource.RLIM_INFINITY else limit  # As glibc chooses it.
    return min(of_a_thread // 2, _MAX_STACK_BYTES)


class _Tokens:
    """Stands in for the model's: its special tokens under their ids, and then every byte."""

    bos_token_id = None

    def __init__(self, count: int, special_tokens: list[tuple[int, str]]) -> None:
        self.eos_token_id = self._first_byte = count
        self.tokens = [b""] * count + [bytes([byte]) for byte in range(256)]
        self.special_token_ids = [token_id for token_id, _ in special_tokens]
        for token_id, name in special_tokens:
            self.tokens[token_id] = name.encode()

    def __call__(self, text: str) -> list[int]:
        return [self._first_byte + byte for byte in text.encode()]


def _compile(vocabulary: str, grammar: str) -> None:
    if vocabulary:
        tokens = LLTokenizer(TokenizerWrapper(_Tokens(*json.loads(vocabulary))))
        LLMatcher(tokens, grammar, log_level=0)
    else:
        LLMatcher.validate_grammar(grammar)


def _compile_within_limits(vocabulary: str, grammar: str) -> None:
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
        thread.submit(_compile, vocabulary, grammar).result()


if __name__ == "__main__":
    _compile_within_limits(*sys.stdin.buffer.read().decode().split("\n", 1))
