"""A model's sampling defaults and end tokens, from generation_config.json and the options."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs
from tokenmill.exceptions import VLLMValidationError
from tokenmill.models import Model
from tokenmill.sampling_params import SamplingParams
from tokenmill.utils import checks

logger = logging.getLogger(__name__)

_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}
_HONOURED_KEYS = (*_FIELDS, "eos_token_id", "do_sample")
# An override is often a whole generation_config.json. These keys cannot change an answer.
_HARMLESS_KEYS = (
    "bos_token_id",
    "pad_token_id",
    "use_cache",
    "cache_implementation",
    "transformers_version",
    "_from_model_config",
)
# These keys are not implemented, and transformers skips each when it has this value.
_NEUTRAL_VALUES = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "length_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # By field of `SamplingParams`.
    eos_token_ids: tuple[int, ...]  # Beside the tokenizer's own.


def generation_defaults(args: EngineArgs, model: Model) -> GenerationDefaults:
    """A bad value in a file is skipped with a warning. One that the caller gave is refused."""
    published, eos_ids = model.generation_config, model.eos_token_ids
    if args.generation_config == "vllm":
        published = {}
    elif args.generation_config != "auto":
        published = ModelSource(args.generation_config, prefer="settings").generation_config()
        eos_ids = _eos_token_ids("generation_config", published, model.vocab_size, eos_ids)
    overrides = args.override_generation_config or {}
    return GenerationDefaults(
        _published_sampling(published) | _overridden_sampling(overrides),
        _eos_token_ids("override_generation_config", overrides, model.vocab_size, eos_ids),
    )


def _published_sampling(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, value in _sampling_fields(config).items():
        try:
            SamplingParams(**{name: value})
            fields[name] = value
        except VLLMValidationError as error:
            logger.warning("Ignoring a value in generation_config.json: %s", error)
    return fields


def _overridden_sampling(overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        has_effect = key not in _HARMLESS_KEYS and value not in (None, _NEUTRAL_VALUES.get(key))
        if has_effect and key not in _HONOURED_KEYS:
            logger.warning(
                "Not applying %r of override_generation_config, so answers are as without it. "
                "The keys that apply are %s.",
                key,
                ", ".join(_HONOURED_KEYS),
            )
    fields = _sampling_fields(overrides)
    try:
        SamplingParams(**fields)
        do_sample = overrides.get("do_sample")
        if do_sample is not None and not checks.flag("do_sample", do_sample):
            fields["temperature"] = 0.0
    except VLLMValidationError as error:
        raise VLLMValidationError(
            f"In override_generation_config, {error}", parameter="override_generation_config"
        ) from None
    return fields


def _sampling_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    return {field: config[key] for key, field in _FIELDS.items() if config.get(key) is not None}


def _eos_token_ids(
    option: str, config: Mapping[str, Any], vocab_size: int, otherwise: tuple[int, ...]
) -> tuple[int, ...]:
    given = config.get("eos_token_id")
    if given is None:
        return otherwise
    ids = given if isinstance(given, list | tuple) else [given]
    try:
        return tuple(checks.token_ids("eos_token_id", ids, vocab_size))
    except VLLMValidationError as error:
        raise VLLMValidationError(f"In {option}, {error}", parameter=option) from None
