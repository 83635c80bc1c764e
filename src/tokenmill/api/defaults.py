"""A model's own sampling defaults, from its generation_config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs
from tokenmill.exceptions import VLLMValidationError
from tokenmill.sampling_params import SamplingParams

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


def default_sampling(args: EngineArgs, published: Mapping[str, Any]) -> dict[str, Any]:
    """By field of `SamplingParams`. A bad value is skipped, unless the caller gave it."""
    if args.generation_config == "vllm":
        published = {}
    elif args.generation_config != "auto":
        published = ModelSource(args.generation_config).generation_config()
    defaults = {}
    for name, value in _sampling_fields(published).items():
        try:
            SamplingParams(**{name: value})
            defaults[name] = value
        except VLLMValidationError as error:
            logger.warning("Ignoring a value in generation_config.json: %s", error)
    overrides = _sampling_fields(args.override_generation_config or {})
    try:
        SamplingParams(**overrides)
    except VLLMValidationError as error:
        raise VLLMValidationError(
            f"In override_generation_config, {error}", parameter="override_generation_config"
        ) from None
    return defaults | overrides


def _sampling_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    return {field: config[key] for key, field in _FIELDS.items() if config.get(key) is not None}
