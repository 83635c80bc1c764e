"""Requests that stand at the server's stated limits, for benchmarks/limits.py.

A case is a set of limits, written `echo+choices`. Where two of them draw on one allowance, such as
the size of a body, they share it.
"""

import itertools
import json
import random
import string

from tests.support.http_client import CHAT, COMPLETIONS
from tokenmill.api.prompts import MAX_SALT_LENGTH
from tokenmill.config import EngineArgs
from tokenmill.sampling_params import (
    MAX_BAD_WORDS,
    MAX_BAD_WORDS_LENGTH,
    MAX_PHRASE_LENGTH,
    MAX_STOP_STRINGS,
)
from tokenmill.server import limits
from tokenmill.server.settings import ServerSettings
from tokenmill.text.tools.offer import MAX_TOOLS

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
CONTEXT, VOCABULARY, MAX_LOGPROBS = 8192, 49152, 20  # Of SmolLM2-135M, and the default.
EMBEDDER_CONTEXT, EMBEDDER_WIDTH = 256, 384  # Of all-MiniLM-L6-v2.
SHORT = 16  # Tokens in a prompt that is not at its limit.

OF_COMPLETIONS = {
    "context": "a prompt that fills the context",
    "prompts": "the most prompts",
    "choices": "the most choices",
    "output": "output to the end of the context, with the most logprobs",
    "echo": "echo, with the most logprobs",
    "text": "a body full of text that has a token for each byte",
    "stops": "the most stop strings at their longest, with the longest id and salt",
    "bad_words": "the most bad words, with the most characters in all",
    "token_lists": "the whole vocabulary in logit_bias and allowed_token_ids",
    "schema": "a schema with an enum of nearly 1 MiB",
}
OF_CHAT = {
    "messages": "tool results up to the limit on values",
    "keys": "messages with keys up to that limit",
    "arguments": "calls whose arguments are strings full of arrays",
    "tools": "the most tools, which fill the body",
    "batch": "the most conversations",
}
ALONE = {
    "tokenize": "the longest text, with token strings",
    "detokenize": "the most ids",
}
OF_POOLING = {
    "embed": "the most texts, each as long as the context, with floats in the reply",
    "embed_ids": "the most token ids, in texts as long as the context",
    "embed_text": "one text that fills the body, and is truncated",
    "token_embed": "as many vectors of tokens as a request may hold",
    "rerank": "the most documents, which fill the body",
    "rerank_query": "a query that fills the body, and the most documents",
}
LIMITS = OF_COMPLETIONS | OF_CHAT | ALONE | OF_POOLING
# The largest reply that a small body can ask for, and the most prompt tokens.
TRIPLES = ["context+choices+echo", "context+prompts+text"]
# It tokenises one prompt after another for a minute and drops most of each, so its peak is early.
STEADY = "prompts+text"
# The cases whose input can be made smaller, each with the share of its limit that is the larger
# of the two inputs. Tokenising megabytes would take up most of the run.
SCALABLE = dict.fromkeys([*OF_CHAT, "detokenize", "stops", "bad_words", "token_lists", "schema"], 1)
SCALABLE |= {
    "tokenize": 0.25,
    STEADY: 0.1,
    "embed": 1,
    "embed_ids": 1,
    "rerank": 1,
    "rerank_query": 1,
}


def all_cases():
    pairs = [*itertools.combinations(OF_COMPLETIONS, 2), *itertools.combinations(OF_CHAT, 2)]
    pairs += [(name, "choices") for name in OF_CHAT if name != "batch"]
    return [*LIMITS, *map("+".join, pairs), *TRIPLES]


def request_for(case, scale=1.0, seed=0):
    """The path and the body. `scale` shrinks the input, and `seed` keeps caches from helping."""
    names, rng = set(case.split("+")), random.Random(f"{case} {seed}")
    if "tokenize" in names:
        text = "1," * int(scale * limits.MAX_TOKENIZE_BYTES / 2)
        return "/tokenize", _encode({"prompt": text, "return_token_strs": True})
    if "detokenize" in names:
        tokens = _ids(rng, int(scale * limits.MAX_DETOKENIZE_TOKENS))
        return "/detokenize", _encode({"tokens": tokens})
    if case in OF_POOLING:
        path, body = _pooling(case, scale, rng)
        return path, _encode(body | {"truncate_prompt_tokens": -1})
    body = {"max_tokens": 1, "seed": 0, "truncate_prompt_tokens": SHORT}
    body |= _sampling(names, scale, rng)
    if names & OF_CHAT.keys():
        path = f"{CHAT}/batch" if "batch" in names else CHAT
        return path, _encode(body | _chat(names, scale, rng))
    return COMPLETIONS, _encode(body | _prompts(names, scale, rng, len(_encode(body))))


def _pooling(case, scale, rng):
    count, num_bytes = int(scale * limits.MAX_TEXTS), ServerSettings.max_body_bytes - 2**17

    def texts(num_texts, length):
        return [_word(rng, 4) + "1," * (length // 2 - 4) for _ in range(num_texts)]

    match case:
        case "embed":
            return EMBEDDINGS, {"input": texts(count, EMBEDDER_CONTEXT + 8)}
        case "embed_ids":
            count = int(scale * limits.MAX_BODY_TOKEN_IDS) // EMBEDDER_CONTEXT
            ids = [_ids(rng, EMBEDDER_CONTEXT) for _ in range(count)]
            return EMBEDDINGS, {"input": ids, "add_special_tokens": False}
        case "embed_text":
            return EMBEDDINGS, {"input": texts(1, num_bytes)}
        case "token_embed":
            count = int(0.95 * EngineArgs.max_request_bytes / EMBEDDER_CONTEXT / EMBEDDER_WIDTH / 4)
            return "/pooling", {"input": texts(count, EMBEDDER_CONTEXT + 8), "task": "token_embed"}
        case "rerank":
            return RERANK, {
                "query": "mill",
                "documents": texts(count, num_bytes // limits.MAX_TEXTS),
            }
    (query,) = texts(1, int(scale * num_bytes))
    return RERANK, {"query": query, "documents": [_word(rng, 8) for _ in range(count)]}


def _sampling(names, scale, rng):
    fields = {}
    if "choices" in names:
        n = limits.MAX_CHOICES // (limits.MAX_PROMPTS if "prompts" in names else 1)
        fields["n"] = min(n, limits.MAX_ECHOING_N) if "echo" in names else n
    if "output" in names:
        fields |= {"max_tokens": CONTEXT, "ignore_eos": True, "logprobs": MAX_LOGPROBS}
    if "echo" in names:
        fields |= {"echo": True, "logprobs": MAX_LOGPROBS}
    if "stops" in names:
        fields["stop"] = _phrases(rng, scale * MAX_STOP_STRINGS, MAX_PHRASE_LENGTH)
        fields["request_id"] = _word(rng, limits.MAX_REQUEST_ID_CHARS)
        fields["cache_salt"] = _word(rng, MAX_SALT_LENGTH)
    if "bad_words" in names:
        fields["bad_words"] = _phrases(
            rng, scale * MAX_BAD_WORDS, MAX_BAD_WORDS_LENGTH // MAX_BAD_WORDS
        )
    if "token_lists" in names:
        ids = list(range(int(scale * VOCABULARY)))
        fields |= {"allowed_token_ids": ids, "logit_bias": dict.fromkeys(ids, 1.0)}
    if "schema" in names:
        fields["guided_json"] = {"enum": [_word(rng, 96) for _ in range(int(scale * 10_000))]}
    return fields


def _prompts(names, scale, rng, num_bytes_used):
    count = int(scale * limits.MAX_PROMPTS) if "prompts" in names else 1
    fields = {"truncate_prompt_tokens": -1} if "context" in names else {}
    if "text" in names:
        length = (ServerSettings.max_body_bytes - num_bytes_used) // (2 * limits.MAX_PROMPTS) - 16
        length *= 1 if "prompts" in names else limits.MAX_PROMPTS
        return fields | {"prompt": ["1," * length + _word(rng, 8) for _ in range(count)]}
    length = min(CONTEXT - 1, limits.MAX_BODY_TOKEN_IDS // count) if "context" in names else SHORT
    return fields | {"prompt": [_ids(rng, length) for _ in range(count)]}


def _chat(names, scale, rng):
    share = scale / max(1, len(names & {"messages", "keys", "arguments", "tools"}))
    num_conversations = int(scale * limits.MAX_PROMPTS) if "batch" in names else 1
    num_values = int(0.95 * share * limits.MAX_JSON_VALUES / num_conversations)
    num_bytes = int(0.85 * share * ServerSettings.max_body_bytes / num_conversations)
    messages, fields = [{"role": "user", "content": _word(rng, 8)}], {}
    if "messages" in names:
        result = {"role": "tool", "tool_call_id": "1", "content": "x" * 100}
        messages += [result] * (num_values // 6)
    if "keys" in names:
        keys = {f"key{index}": 0 for index in range(num_values // 8)}
        messages += [{"role": "user", "content": "x"} | keys] * 4
    if "arguments" in names:
        function = {"name": "f", "arguments": json.dumps({"a": [[]] * (num_values // 2)})}
        messages += [{"role": "assistant", "tool_calls": [{"function": function}]}] * 4
    if "tools" in names:
        count = max(1, int(scale * MAX_TOOLS) // num_conversations)
        text = "x" * (num_bytes // count)
        functions = ({"name": f"f{index}", "description": text} for index in range(count))
        fields["tools"] = [{"type": "function", "function": each} for each in functions]
    return fields | {"messages": [messages] * num_conversations if "batch" in names else messages}


def _ids(rng, count):
    return rng.choices(range(1000, 10_000), k=count)


def _word(rng, length):
    return "".join(rng.choices(string.ascii_lowercase, k=length))


def _phrases(rng, count, length):
    return [_word(rng, length) for _ in range(int(count))]


def _encode(body):
    return json.dumps(body, separators=(",", ":")).encode()
