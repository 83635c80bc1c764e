"""What a `general.architecture` means: its settings, its tensors, and what llama.cpp assumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.models.definition import Config
from tokenmill.models.gguf.settings import Settings, head_config


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    model_type: str  # Of the family that runs it, unless `translate` names another.
    translate: Callable[[Settings], Config]
    tensor_names: Mapping[str, str]
    interleaves_heads: bool = False  # See `Matrix.interleaved_heads`.
    norms_include_one: bool = False  # The file has 1 + weight.
    # Settings that describe the file's tensors, and so outrank the original's config.json.
    facts: Config = field(default_factory=dict)
    sign: str | None = None  # The setting that tells it from another architecture of this name.

    def config(self, file: GGUFFile) -> Config:
        settings = Settings(file, self.name)
        # A file has no such setting: its head is tied unless it holds another.
        config = {"model_type": self.model_type, "tie_word_embeddings": True}
        config |= head_config(settings) | self.translate(settings)
        settings.refuse_the_rest()
        return config
