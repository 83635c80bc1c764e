"""The forms of a prompt, read into token ids that the model can take."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tokenmill.api.loading import LoadedModel
from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils import checks

MAX_CHARACTERS_PER_TOKEN = 64  # On average over a whole context. Prose has about four.
MAX_SALT_LENGTH = 4096  # Every choice hashes it, on the engine's thread.

_UNSUPPORTED_KEYS = ("multi_modal_data", "prompt_embeds", "encoder_prompt", "decoder_prompt")


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    cache_salt: str | None


@dataclass(frozen=True, slots=True)
class Tokenization:
    """The caller's `tokenization_kwargs`."""

    add_special_tokens: bool = True
    max_length: int | None = None  # -1 is the most that leaves room for one token.
    keeps_end: bool = True

    @classmethod
    def of(cls, kwargs: Mapping[str, Any] | None) -> Self:
        given = {name: value for name, value in (kwargs or {}).items() if value is not None}
        add_special = checks.flag("add_special_tokens", given.pop("add_special_tokens", True))
        side, length = "left", given.pop("truncate_prompt_tokens", None)
        max_length = given.pop("max_length", -1)
        if given.pop("truncation", False) and length is None:  # As transformers spells it.
            side, length = "right", max_length
        side = checks.one_of(
            "truncation_side", given.pop("truncation_side", side), ("left", "right")
        )
        if length is not None and checks.integer("truncate_prompt_tokens", length, -1) == 0:
            checks.refuse("truncate_prompt_tokens", "at least 1, or -1", length)
        for name in given:
            raise UnsupportedError(f"tokenization_kwargs has no option {name!r}.", parameter=name)
        return cls(add_special, length, side == "left")


def as_prompts(prompts: object) -> list[object]:
    """One prompt or many, as a list."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    many = checks.items("prompts", prompts)
    return [many] if many and isinstance(many[0], numbers.Integral) else many


def require_tokenizer(model: LoadedModel, parameter: str) -> Tokenizer:
    if model.tokenizer is None:
        raise VLLMValidationError(
            f"This {parameter} needs the tokenizer, which skip_tokenizer_init left out.",
            parameter=parameter,
        )
    return model.tokenizer


def read_prompt(model: LoadedModel, prompt: object, tokenization: Tokenization) -> Prompt:
    fields = _fields(prompt)
    text, ids, salt = (fields.get(key) for key in ("prompt", "prompt_token_ids", "cache_salt"))
    if text is not None:
        text = checks.text("prompt", text)
    if salt is not None and len(checks.text("cache_salt", salt)) > MAX_SALT_LENGTH:
        checks.refuse("cache_salt", f"at most {MAX_SALT_LENGTH} characters long", len(salt))
    if ids is not None:
        ids = checks.items("prompt", ids)
    elif text is not None:
        ids = _encode(model, text, tokenization)
    else:
        checks.refuse("prompt", "a dict with 'prompt' or 'prompt_token_ids'", prompt)

    context = model.config.max_model_len
    if (length := tokenization.max_length) is not None:
        length = context - 1 if length == -1 else length
        ids = ids[-length:] if tokenization.keeps_end else ids[:length]
    if not ids:
        raise VLLMValidationError("The prompt is empty: it has no tokens.", parameter="prompt")
    if len(ids) >= context:
        raise _too_long(context, f"{len(ids)} tokens")
    return Prompt(text, checks.token_ids("prompt", ids, model.config.vocab_size), salt)


def _encode(model: LoadedModel, text: str, tokenization: Tokenization) -> list[int]:
    """Megabytes of text would take seconds and gigabytes to tokenise, only to be refused."""
    context = model.config.max_model_len
    most = context * MAX_CHARACTERS_PER_TOKEN
    if len(text) > most:
        if tokenization.max_length is None:
            raise _too_long(context, f"{len(text)} characters")
        text = text[-most:] if tokenization.keeps_end else text[:most]
    return require_tokenizer(model, "prompt").encode(text, tokenization.add_special_tokens)


def _too_long(context: int, size: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"This model's maximum context length is {context} tokens, of which a prompt may take "
        f"{context - 1}. This prompt has {size}.",
        parameter="prompt",
    )


def _fields(prompt: object) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Mapping):
        for key in _UNSUPPORTED_KEYS:
            if prompt.get(key) is not None:
                raise UnsupportedError(f"{key} is not supported: prompts are text.", parameter=key)
        return prompt
    if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        checks.refuse("prompt", "a string, a list of token ids or a dict", prompt)
    return {"prompt_token_ids": prompt}
