"""The fields that the chat and completions routes read alike."""

import sys

from tokenmill.api.prompts import Tokenization
from tokenmill.exceptions import VLLMValidationError
from tokenmill.server.apis.fields import given, read_options, refuse_if_set
from tokenmill.server.apis.openai.requests import GenerationRequest
from tokenmill.server.http.endpoint import RequestHead
from tokenmill.server.jobs.request import JobOptions, JsonObject
from tokenmill.server.model import ServedModel
from tokenmill.utils import checks

_NO_LIMIT = (-1, -2)  # For llama.cpp and its clients, a `max_tokens` that fills the context.
_NO_SUCH_SAMPLER = "this server lacks that sampler of llama.cpp"
_ONE_ENGINE = "this server passes no cache to another"
_REFUSALS = {
    "use_beam_search": "LLM.beam_search offers it in Python",
    "watermarking": "this server marks no text",
    "return_weight_versions": "the weights never change; see system_fingerprint",
    "kv_transfer_params": _ONE_ENGINE,
    "ec_transfer_params": _ONE_ENGINE,
    "n_probs": "use logprobs",
    "lora": "name the adapter in `model`",
    "dry_multiplier": _NO_SUCH_SAMPLER,
    "dynatemp_range": _NO_SUCH_SAMPLER,
    "mirostat": _NO_SUCH_SAMPLER,
    "xtc_probability": _NO_SUCH_SAMPLER,
}


def options_of(
    model: ServedModel,
    wire: GenerationRequest,
    head: RequestHead,
    id_prefix: str,
    *,
    add_special_tokens: bool,
) -> JobOptions:
    """`add_special_tokens` is the route's default."""
    _check(wire)
    options = read_options(model, wire, head, id_prefix, _formats(wire))
    options.tokenization = Tokenization(
        add_special_tokens if wire.add_special_tokens is None else wire.add_special_tokens,
        wire.truncate_prompt_tokens,
        wire.truncation_side,
    )
    options.params.watermarking = None  # False is as good as absent here.
    if wire.stop == "":
        options.params.stop = None
    if wire.repetition_penalty is None and wire.repeat_penalty is not None:
        options.params.repetition_penalty = wire.repeat_penalty
        options.wire_names["repetition_penalty"] = "repeat_penalty"
    if wire.max_tokens is not None:
        set_max_tokens(options, wire.max_tokens, "max_tokens")
    elif wire.n_predict is not None:
        set_max_tokens(options, wire.n_predict, "n_predict")
    return options


def set_max_tokens(options: JobOptions, count: int, wire_name: str) -> None:
    has_no_limit = count in _NO_LIMIT
    options.params.max_tokens = sys.maxsize if has_no_limit else count
    options.max_tokens_is_ceiling = has_no_limit or wire_name == "n_predict"
    options.score_only = options.max_tokens_is_ceiling and count == 0
    options.wire_names["max_tokens"] = wire_name


def _check(wire: GenerationRequest) -> None:
    refuse_if_set(wire, _REFUSALS)
    if wire.typical_p is not None and wire.typical_p < 1:
        checks.refuse("typical_p", f"1, since {_NO_SUCH_SAMPLER}", wire.typical_p)
    if wire.top_n_sigma is not None and wire.top_n_sigma > 0:
        checks.refuse("top_n_sigma", f"-1, since {_NO_SUCH_SAMPLER}", wire.top_n_sigma)
    if wire.repeat_penalty not in (None, 1) and wire.repeat_last_n not in (None, -1):
        expected = "-1, since the penalty covers the whole context"
        checks.refuse("repeat_last_n", expected, wire.repeat_last_n)
    if wire.prompt_logprobs and wire.stream:
        message = "prompt_logprobs cannot be streamed."
        raise VLLMValidationError(message, parameter="prompt_logprobs")


def _formats(wire: GenerationRequest) -> dict[str, JsonObject]:
    return {
        "json_schema": given({"json": wire.json_schema}),
        "grammar": given({"grammar": wire.grammar or None}),  # llama.cpp's clients send "".
    }
