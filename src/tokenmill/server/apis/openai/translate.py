"""The part of a job that the chat and completions routes fill in alike."""

import secrets
from collections.abc import Mapping
from typing import Any

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.server.apis.openai.requests import GenerationRequest, Sampling
from tokenmill.server.http.endpoint import Headers
from tokenmill.server.limits import MAX_REQUEST_ID_CHARS
from tokenmill.utils import checks

_MAX_BIAS = 100.0


def check_shared(wire: GenerationRequest) -> None:
    if wire.use_beam_search:
        raise UnsupportedError("use_beam_search is not supported.", parameter="use_beam_search")
    if wire.stream_options is not None and not wire.stream:
        raise VLLMValidationError("stream_options needs stream=true.", parameter="stream_options")
    if wire.prompt_logprobs and wire.stream:
        message = "prompt_logprobs cannot be streamed."
        raise VLLMValidationError(message, parameter="prompt_logprobs")


def label_of(prefix: str, wire: GenerationRequest, headers: Headers) -> str:
    # ASGI gives header bytes as Latin-1, but clients that send other scripts send UTF-8.
    from_header = headers.get("x-request-id", "").encode("latin-1").decode(errors="replace")
    if len(from_header) > MAX_REQUEST_ID_CHARS:
        checks.refuse("X-Request-Id", f"at most {MAX_REQUEST_ID_CHARS} characters", from_header)
    return prefix + (from_header or wire.request_id or secrets.token_hex(8))


def priority_of(wire: GenerationRequest, headers: Headers) -> int:
    header = headers.get("x-vllm-priority")
    if header is None:
        return wire.priority or 0
    try:
        return int(header)
    except ValueError:
        checks.refuse("X-Vllm-Priority", "an integer", header)


def sampling_fields(wire: GenerationRequest) -> dict[str, Any]:
    fields = {name: getattr(wire, name) for name in Sampling.__struct_fields__}
    return fields | {"logit_bias": _clamped(wire.logit_bias) if wire.logit_bias else None}


def tokenization_of(wire: GenerationRequest, *, add_special_tokens: bool) -> dict[str, Any]:
    """`add_special_tokens` is the route's default."""
    names = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
    given = {name: value for name in names if (value := getattr(wire, name)) is not None}
    return {"add_special_tokens": add_special_tokens, **given}


def _clamped(biases: Mapping[int, float]) -> dict[int, float]:
    return {token: min(max(bias, -_MAX_BIAS), _MAX_BIAS) for token, bias in biases.items()}
