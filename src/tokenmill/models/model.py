"""A model whose config has been read and accepted, and whose weights are fetched on demand."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import msgspec

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.protocol import Checkpoint
from tokenmill.checkpoint.sentence_transformers import MODULES
from tokenmill.checkpoint.source import ModelSource
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Config, Definition
from tokenmill.models.encoder import Encoder
from tokenmill.models.families import architecture_of, define, published_names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.checkpoint import GGUFCheckpoint, vocab_size
from tokenmill.models.module import Module
from tokenmill.models.ops import Program
from tokenmill.models.pooling.head import Head, choose_head
from tokenmill.models.pooling.pooler import HeadSettings, PoolingOptions


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class Model:
    def __init__(
        self,
        open_checkpoint: Callable[[], Checkpoint],
        definition: Definition,
        generation_config: Config,
        eos_token_ids: tuple[int, ...],
        head: Head | None = None,
    ) -> None:
        self.head = head  # None if it generates.
        self._open_checkpoint = open_checkpoint
        self._definition = definition
        self.architecture = definition.architecture
        self.vocab_size = definition.vocab_size
        self.max_positions = definition.max_positions
        self.generation_config = generation_config
        self.eos_token_ids = eos_token_ids

    def record(self, max_model_len: int) -> Program:
        """Fetches and indexes the weights, and checks their names and shapes."""
        head, root = self.head, Module(self._checkpoint)
        builder = Builder(head.scope if head else None, max_model_len)
        with refusing(self._checkpoint.model_name, self._checkpoint.config_name):
            self._definition.record(builder, root, max_model_len)
            if head:
                head.record(builder, self._definition, root)
        return builder.finish()

    def identity(self) -> str:
        """A digest of the config and every vector, the same however the files are sharded.

        The runner hashes the other tensors, since it reads them anyway.
        """
        digest = hashlib.sha256(msgspec.json.encode((self.architecture, self._definition)))
        for name, tensor in sorted(self._checkpoint.tensors.items()):
            digest.update(ascii((name, tensor.dtype, tensor.shape)).encode())
            if len(tensor.shape) < 2:
                digest.update(tensor.read(0, tensor.size))
        if head := self.head:
            digest.update(ascii((head.pooler, head.scope, head.modules)).encode())
            for vector in head.vectors:
                digest.update(vector.tobytes())
        return digest.hexdigest()

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return self._open_checkpoint()


def open_model(
    source: ModelSource,
    hf_overrides: Mapping[str, Any] | None = None,
    pooling: PoolingOptions | None = None,
) -> Model:
    """Refuses what is unsupported, before any safetensors weights are downloaded."""
    file, overrides = source.gguf(), dict(hf_overrides or {})
    config = source.config() if source.has_config() else {}
    generation_config = source.generation_config()

    config_name = "config.json" if source.has_config() else "GGUF header"
    with refusing(source.name, f"{config_name} with hf_overrides" if overrides else config_name):
        architecture = None
        if file is not None:
            with refusing(source.name, "GGUF header"):
                architecture = architecture_of(file)
                config = config if source.has_config() else architecture.config(file)
                overrides = gguf_facts(file) | architecture.facts | overrides
        pooling = pooling or PoolingOptions()
        settings = msgspec.convert(config | overrides, HeadSettings, str_keys=True)
        pools = pooling.pools
        if pools is None:
            is_encoder = any(
                each.model_type == settings.model_type and issubclass(each.family, Encoder)
                for each in published_names()
            )
            pools = bool(pooling.task or is_encoder or settings.pools or source.has_file(MODULES))
        # The head says which way attention sees. A family that generates would refuse this key.
        definition = define(
            config, overrides | ({"use_bidirectional_attention": None} if pools else {})
        )
        if not pools and (isinstance(definition, Encoder) or not settings.is_causal):
            raise ValueError("attention sees both ways, so the model cannot generate")
        open_checkpoint: Callable[[], Checkpoint] = source.weights
        if file and architecture:
            open_checkpoint = gguf_opener(source.name, config_name, file, architecture, definition)
        head = (
            choose_head(source, definition, settings, pooling, open_checkpoint) if pools else None
        )
        ends = _end_tokens(config | overrides)
        ends += _end_tokens(_text_config(config) | _text_config(overrides))
    with refusing(source.name, "generation_config.json"):
        ends += _end_tokens(generation_config)

    # Some configs say "none" with -1, or keep an id from a larger vocabulary.
    ends = [end for end in ends if 0 <= end < definition.vocab_size]
    return Model(open_checkpoint, definition, generation_config, tuple(dict.fromkeys(ends)), head)


def gguf_facts(file: GGUFFile) -> Config:
    """The original's config may differ here: the converter drops rows that no token has."""
    return {"vocab_size": vocab_size(file), "quantization_config": None, "quantization": None}


def gguf_opener(
    name: str, config_name: str, file: GGUFFile, architecture: Architecture, definition: Definition
) -> Callable[[], Checkpoint]:
    if architecture not in definition.gguf:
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
def refusing(name: str, where: str) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except ValueError as error:
        raise ModelLoadError(f"Cannot run {name}: in its {where}, {error}.") from error
