"""Qwen2, Qwen2.5 and Qwen3."""

from typing import Annotated

import msgspec

from tokenmill.models.definition import Config, Count, Length, Width
from tokenmill.models.windowed import Windowed


class _Qwen(Windowed, frozen=True, kw_only=True):
    vocab_size: Width = 151936
    intermediate_size: Width = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    max_window_layers: Annotated[int, msgspec.Meta(ge=0)] = 28  # Layers before the window starts.

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen2(_Qwen, frozen=True, kw_only=True):
    """Llama with a bias on queries, keys and values, but not on the output of attention."""

    architecture = "Qwen2ForCausalLM"
    model_type = "qwen2"

    @property
    def qkv_bias(self) -> bool:
        return True

    @classmethod
    def respell(cls, config: Config) -> Config:
        return super().respell(config) | {"attention_bias": False}  # transformers never reads it.


class Qwen3(_Qwen, frozen=True, kw_only=True):
    """Llama with an RMS norm on each query and key head."""

    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"
    norms_heads = True

    head_dim: Width | None = 128
