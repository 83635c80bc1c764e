"""Mistral: Llama with a sliding window, which later releases turn off."""

from tokenmill.models.definition import Count, Length, Width
from tokenmill.models.llama import LLAMA_GGUF
from tokenmill.models.windowed import Windowed


class Mistral(Windowed, frozen=True, kw_only=True):
    architecture = "MistralForCausalLM"
    model_type = "mistral"
    aliases = (("MinistralForCausalLM", "ministral"),)  # Its name if it has layer_types.
    gguf = (LLAMA_GGUF,)

    intermediate_size: Width = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072
