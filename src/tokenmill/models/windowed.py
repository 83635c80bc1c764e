"""Llama's forward pass with a sliding window, in every layer or in those that layer_types names."""

from tokenmill.models.decoder import FULL as FULL
from tokenmill.models.decoder import SLIDING as SLIDING
from tokenmill.models.definition import Length
from tokenmill.models.llama import Llama


class Windowed(Llama, frozen=True, kw_only=True):
    sliding_window: Length | None = 4096
    layer_types: tuple[str, ...] | None = None

    def windows(self) -> list[int | None]:
        layers = range(self.num_hidden_layers)
        return [self.sliding_window if self.slides(layer) else None for layer in layers]

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == SLIDING

    def slides_by_default(self, layer: int) -> bool:
        return True

    def __post_init__(self) -> None:
        self.sliding_layers(self.layer_types, self.slides_by_default)  # It raises for bad types.
        super().__post_init__()
