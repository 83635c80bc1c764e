"""The fields that the chat and completions routes read alike."""

import msgspec

from tokenmill.api.prompts import Tokenization
from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.server.apis.fields import given, read_options
from tokenmill.server.apis.openai.requests import GenerationRequest, ResponseFormat
from tokenmill.server.http.endpoint import RequestHead
from tokenmill.server.jobs.request import JsonObject, Options

_GUIDED_KINDS = ("json", "regex", "choice", "grammar")


def options_of(
    wire: GenerationRequest, head: RequestHead, id_prefix: str, *, add_special_tokens: bool
) -> Options:
    """`add_special_tokens` is the route's default."""
    _check(wire)
    options = read_options(wire, head, id_prefix, _formats(wire))
    if options.constraint and wire.guided_whitespace_pattern is not None:
        options.constraint.options.setdefault("whitespace_pattern", wire.guided_whitespace_pattern)
    options.tokenization = Tokenization(
        add_special_tokens if wire.add_special_tokens is None else wire.add_special_tokens,
        wire.truncate_prompt_tokens,
        wire.truncation_side,
    )
    return options


def _check(wire: GenerationRequest) -> None:
    if wire.use_beam_search:
        raise UnsupportedError("use_beam_search is not supported.", parameter="use_beam_search")
    if wire.stream_options is not None and not wire.stream:
        raise VLLMValidationError("stream_options needs stream=true.", parameter="stream_options")
    if wire.prompt_logprobs and wire.stream:
        message = "prompt_logprobs cannot be streamed."
        raise VLLMValidationError(message, parameter="prompt_logprobs")


def _formats(wire: GenerationRequest) -> dict[str, JsonObject]:
    formats = {"response_format": _from_format(wire.response_format)}
    for kind in _GUIDED_KINDS:
        formats[f"guided_{kind}"] = given({kind: getattr(wire, f"guided_{kind}")})
    return formats


def _from_format(response_format: ResponseFormat | None) -> JsonObject:
    if response_format is None or response_format.type == "text":
        return {}
    if response_format.type == "json_object":
        return {"json_object": True}
    if response_format.type == "structural_tag":
        tag = given(msgspec.to_builtins(response_format))
        return {"structural_tag": msgspec.json.encode(tag).decode()}
    if response_format.json_schema is None:
        message = "A response_format of type json_schema needs json_schema.schema."
        raise VLLMValidationError(message, parameter="response_format")
    return {"json": response_format.json_schema.schema}
