"""A model whose config has been read and accepted, and whose weights are fetched on demand."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import msgspec

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.protocol import Checkpoint
from tokenmill.checkpoint.source import ModelSource
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Config, Definition
from tokenmill.models.families import define
from tokenmill.models.gguf.architectures import Architecture, architecture_of
from tokenmill.models.gguf.checkpoint import GGUFCheckpoint, vocab_size
from tokenmill.models.module import Module
from tokenmill.models.ops import Program


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class Model:
    def __init__(
        self,
        open_checkpoint: Callable[[], Checkpoint],
        definition: Definition,
        generation_config: Config,
        eos_token_ids: tuple[int, ...],
    ) -> None:
        self._open_checkpoint = open_checkpoint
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
        """A digest of the config and every vector, the same however the files are sharded.

        The runner hashes the matrices, since it reads them anyway.
        """
        digest = hashlib.sha256(msgspec.json.encode((self.architecture, self._definition)))
        for name, tensor in sorted(self._checkpoint.tensors.items()):
            digest.update(ascii((name, tensor.dtype, tensor.shape)).encode())
            if len(tensor.shape) < 2:
                digest.update(tensor.read(0, tensor.size))
        return digest.hexdigest()

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return self._open_checkpoint()


def open_model(source: ModelSource, hf_overrides: Mapping[str, Any] | None = None) -> Model:
    """Refuses what is unsupported, before any safetensors weights are downloaded."""
    file, overrides = source.gguf(), dict(hf_overrides or {})
    config = source.config() if source.has_config() else {}
    generation_config = source.generation_config()

    config_name = "config.json" if source.has_config() else "GGUF header"
    with refusing(source, f"{config_name} with hf_overrides" if overrides else config_name):
        if file is None:
            definition = define(config, overrides)
            open_checkpoint: Callable[[], Checkpoint] = source.weights
        else:
            definition, open_checkpoint = _open_gguf(source, file, config, config_name, overrides)
        ends = _end_tokens(config | overrides)
        ends += _end_tokens(_text_config(config) | _text_config(overrides))
    with refusing(source, "generation_config.json"):
        ends += _end_tokens(generation_config)

    # Some configs say "none" with -1, or keep an id from a larger vocabulary.
    ends = [end for end in ends if 0 <= end < definition.vocab_size]
    return Model(open_checkpoint, definition, generation_config, tuple(dict.fromkeys(ends)))


def _open_gguf(
    source: ModelSource, file: GGUFFile, config: Config, config_name: str, overrides: Config
) -> tuple[Definition, Callable[[], Checkpoint]]:
    with refusing(source, "GGUF header"):
        architecture = architecture_of(file)
        if not source.has_config():
            config = architecture.config(file)
        facts = gguf_facts(file) | architecture.facts
    definition = define(config, facts | overrides)
    return definition, gguf_opener(source.name, config_name, file, architecture, definition)


def gguf_facts(file: GGUFFile) -> Config:
    """The original's config may differ here: the converter drops rows that no token has."""
    return {"vocab_size": vocab_size(file), "quantization_config": None, "quantization": None}


def gguf_opener(
    name: str, config_name: str, file: GGUFFile, architecture: Architecture, definition: Definition
) -> Callable[[], Checkpoint]:
    if definition.model_type not in architecture.model_types:
        raise ValueError(
            f"the model is a {definition.architecture}, "
            f"but the file's architecture is {architecture.name}"
        )
    head_size = definition.head_size if isinstance(definition, Decoder) else 0
    return partial(GGUFCheckpoint, name, config_name, file, architecture, head_size)


def _end_tokens(config: Config) -> list[int]:
    ids = msgspec.convert(config, _EndTokens).eos_token_id
    return [ids] if isinstance(ids, int) else ids or []


def _text_config(config: Config) -> Config:
    text_config = config.get("text_config")
    return text_config if isinstance(text_config, dict) else {}


@contextmanager
def refusing(source: ModelSource, where: str) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except ValueError as error:
        raise ModelLoadError(f"Cannot run {source.name}: in its {where}, {error}.") from error
