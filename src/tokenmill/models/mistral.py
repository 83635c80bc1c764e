"""Mistral: Llama with a sliding window, which later releases turn off."""

from tokenmill.models.definition import Count, Length, Width
from tokenmill.models.windowed import Windowed


class Mistral(Windowed, frozen=True, kw_only=True):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    intermediate_size: Width = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072


class Ministral(Mistral, frozen=True, kw_only=True):
    """The name under which transformers saves a Mistral that has layer_types."""

    architecture = "MinistralForCausalLM"
    model_type = "ministral"
