"""Llama's forward pass with a sliding window, in every layer or in those that layer_types names."""

from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Length
from tokenmill.models.llama import llama_pass


class Windowed(Decoder, frozen=True, kw_only=True):
    sliding_window: Length | None = 4096
    layer_types: tuple[str, ...] | None = None

    record = llama_pass

    def windows(self) -> list[int | None]:
        sliding = self.sliding_layers(self.layer_types, default=lambda layer: True)
        return [self.sliding_window if slides else None for slides in sliding]
