"""SmolLM3: Llama with no position embedding in every fourth layer."""

from tokenmill.models.definition import Count, Length, Width
from tokenmill.models.rope import RopeSettings, Theta
from tokenmill.models.windowed import Windowed


class SmolLM3(Windowed, frozen=True, kw_only=True):
    architecture = "SmolLM3ForCausalLM"
    model_type = "smollm3"

    vocab_size: Width = 128256
    hidden_size: Width = 2048
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    tie_word_embeddings: bool = True
    max_position_embeddings: Length = 32768
    rope_theta: Theta = 2e6
    use_sliding_window: bool = False
    sliding_window: Length | None = None
    no_rope_layers: tuple[int, ...] | None = None  # Despite the name, 1 is a layer that rotates.
    no_rope_layer_interval: Count = 4

    def rope_settings(self, layer: int) -> RopeSettings | None:
        return super().rope_settings(layer) if self._rotates(layer) else None

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self._rotates(layer)

    def _rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        return self.no_rope_layers[layer] != 0

    def __post_init__(self) -> None:
        self.check_covers_layers("no_rope_layers", self.no_rope_layers)
        super().__post_init__()
