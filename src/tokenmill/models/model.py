"""A model whose config has been read and accepted, and whose weights are fetched on demand."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec

from tokenmill.checkpoint.protocol import Checkpoint
from tokenmill.checkpoint.source import ModelSource
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.builder import Builder
from tokenmill.models.definition import Config, Definition
from tokenmill.models.families import define
from tokenmill.models.module import Module
from tokenmill.models.ops import Program

_SAMPLE_BYTES = 256


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class Model:
    def __init__(
        self,
        source: ModelSource,
        definition: Definition,
        generation_config: Config,
        eos_token_ids: tuple[int, ...],
    ) -> None:
        self._source = source
        self._definition = definition
        self.architecture = definition.architecture
        self.vocab_size = definition.vocab_size
        self.max_positions = definition.max_positions
        self.generation_config = generation_config
        self.eos_token_ids = eos_token_ids

    def record(self, max_model_len: int) -> Program:
        """Fetches and indexes the weights, and checks their names and shapes."""
        builder = Builder()
        self._definition.record(builder, Module(self._checkpoint), max_model_len)
        return builder.finish()

    def identity(self) -> str:
        """A digest of the config, every vector and samples of every matrix.

        It is the same on every machine, however the files are sharded.
        """
        digest = hashlib.sha256(msgspec.json.encode((self.architecture, self._definition)))
        for name, tensor in sorted(self._checkpoint.tensors.items()):
            digest.update(ascii((name, tensor.dtype, tensor.shape)).encode())
            if len(tensor.shape) < 2:
                digest.update(tensor.read(0, tensor.size))
                continue
            for start in (0, tensor.size // 2, max(0, tensor.size - _SAMPLE_BYTES)):
                digest.update(tensor.read(start, _SAMPLE_BYTES))
        return digest.hexdigest()

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return self._source.weights()


def open_model(source: ModelSource, hf_overrides: Mapping[str, Any] | None = None) -> Model:
    """Refuses what is unsupported, before any weights are downloaded."""
    config, generation_config = source.config(), source.generation_config()
    overrides = dict(hf_overrides or {})
    try:
        definition = define(config, overrides)
        config_ends = _end_tokens(config | overrides)
        config_ends += _end_tokens(_text_config(config) | _text_config(overrides))
    except ValueError as error:
        where = "config.json with hf_overrides" if overrides else "config.json"
        raise _refusal(source, where, error) from error
    try:
        generation_ends = _end_tokens(generation_config)
    except ValueError as error:
        raise _refusal(source, "generation_config.json", error) from error

    # Some configs say "none" with -1, or keep an id from a larger vocabulary.
    ends = [end for end in config_ends + generation_ends if 0 <= end < definition.vocab_size]
    return Model(source, definition, generation_config, tuple(dict.fromkeys(ends)))


def _end_tokens(config: Config) -> list[int]:
    ids = msgspec.convert(config, _EndTokens).eos_token_id
    return [ids] if isinstance(ids, int) else ids or []


def _text_config(config: Config) -> Config:
    text_config = config.get("text_config")
    return text_config if isinstance(text_config, dict) else {}


def _refusal(source: ModelSource, where: str, error: Exception) -> ModelLoadError:
    return ModelLoadError(f"Cannot run {source.name}: in its {where}, {error}.")
