"""Llama's forward pass with a sliding window, in every layer or in those that layer_types names."""

from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Length
from tokenmill.models.llama import llama_pass
from tokenmill.models.module import Module


class Windowed(Decoder, frozen=True, kw_only=True):
    sliding_window: Length | None = 4096
    layer_types: tuple[str, ...] | None = None

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        llama_pass(self, builder, root, max_model_len)

    def windows(self) -> list[int | None]:
        sliding = self.sliding_layers(self.layer_types, default=lambda layer: True)
        return [self.sliding_window if slides else None for slides in sliding]
