"""Llama's decoder with a sliding window in some or all layers."""

from collections.abc import Sized

from tokenmill.checkpoint.messages import quoted
from tokenmill.models.definition import Length, unsupported
from tokenmill.models.llama import Llama

FULL, SLIDING = LAYER_TYPES = ("full_attention", "sliding_attention")


class Windowed(Llama, frozen=True, kw_only=True):
    sliding_window: Length | None = 4096
    layer_types: tuple[str, ...] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == SLIDING

    def slides_by_default(self, layer: int) -> bool:
        """The family's rule for a config without layer_types."""
        return True

    def check_covers_layers(self, name: str, values: Sized | None) -> None:
        if values is not None and len(values) < self.num_hidden_layers:
            raise ValueError(f"{name} has {len(values)} values for {self.num_hidden_layers} layers")

    def __post_init__(self) -> None:
        self.check_covers_layers("layer_types", self.layer_types)
        for layer_type in self.layer_types or ():
            if layer_type not in LAYER_TYPES:
                raise unsupported(f"the layer type {quoted(layer_type)}", *LAYER_TYPES)
        super().__post_init__()
