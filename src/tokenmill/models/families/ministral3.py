"""Ministral 3 and Devstral 2, and the text model inside a Mistral 3 that also reads images."""

import dataclasses
from typing import Annotated, ClassVar, TypeAlias

import msgspec

from tokenmill.checkpoint.messages import quoted
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import (
    Config,
    Count,
    Epsilon,
    GGUFArchitectures,
    Length,
    Positive,
    Width,
    text_settings,
    unsupported,
)
from tokenmill.models.families.mistral import Mistral
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, decoder_config
from tokenmill.models.llama import LLAMA_GGUF, llama_pass
from tokenmill.models.rope import RopeSettings, Scaling, Theta, Yarn

_Beta: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e3)]


def _gguf_settings(settings: Settings) -> Config:
    config = decoder_config(settings)
    # A file keeps only one of YaRN's two weights. llama.cpp takes the other to be 1.
    if weight := settings.take_unless_off("rope.scaling.yarn_log_multiplier", Positive):
        config["rope_scaling"] |= {"mscale": 1.0, "mscale_all_dim": weight}
    beta = settings.take_unless_off("attention.temperature_scale", Positive)
    return config | {"llama_4_scaling_beta": beta or 0.0}


_GGUF = Architecture("mistral3", "ministral3", _gguf_settings, names.LLAMA, interleaves_heads=True)


class Ministral3(Decoder, frozen=True, kw_only=True):
    """Mistral with YaRN, whose queries grow each time a position passes the original context."""

    architecture = "Ministral3ForCausalLM"
    model_type = "ministral3"
    gguf: ClassVar[GGUFArchitectures] = (_GGUF,)

    vocab_size: Width = 131072
    intermediate_size: Width = 14336
    num_hidden_layers: Count = 34
    num_key_value_heads: Count | None = 8
    head_dim: Width | None = 128
    rms_norm_eps: Epsilon = 1e-5
    max_position_embeddings: Length = 262144
    sliding_window: Length | None = None
    layer_types: tuple[str, ...] | None = None
    rope_theta: Theta = 1e6
    rope_scaling: Scaling | None = Yarn(
        factor=16.0, original_max_position_embeddings=16384, mscale=1.0, mscale_all_dim=1.0
    )
    llama_4_scaling_beta: _Beta = 0.1  # Configs keep it among the RoPE settings.

    record = llama_pass

    def windows(self) -> list[int | None]:
        sliding = self.sliding_layers(self.layer_types, default=lambda layer: True)
        return [self.sliding_window if slides else None for slides in sliding]

    @property
    def rotation(self) -> RopeSettings:
        return dataclasses.replace(super().rotation, query_gain=self.llama_4_scaling_beta)

    @classmethod
    def respell(cls, config: Config) -> Config:
        config = super().respell(config)
        if "llama_4_scaling_beta" in (config.get("rope_scaling") or {}):
            config["llama_4_scaling_beta"] = config["rope_scaling"]["llama_4_scaling_beta"]
        return config


class Mistral3(Ministral3, frozen=True, kw_only=True):
    """Runs the text model alone: a Ministral 3, or a Mistral as in Mistral Small 3.1 and 3.2."""

    architecture = "Mistral3ForConditionalGeneration"
    model_type = "mistral3"
    gguf = (_GGUF, LLAMA_GGUF)

    hidden_size: Width = 5120
    intermediate_size: Width = 32768
    num_hidden_layers: Count = 40
    tie_word_embeddings: bool = True
    max_position_embeddings: Length = 131072
    rope_theta: Theta = 1e9
    rope_scaling: Scaling | None = None
    llama_4_scaling_beta: _Beta = 0.0

    @classmethod
    def respell(cls, config: Config) -> Config:
        flat = super().respell(text_settings(config))
        if config.get("tie_word_embeddings") is None:
            flat.pop("tie_word_embeddings", None)  # The outer model's default outranks the inner's.
        kind = (config.get("text_config") or {}).get("model_type")
        if kind is None:
            return flat
        for family in Mistral, Ministral3:
            if kind == family.model_type:
                defaults: Config = msgspec.to_builtins(family())
                del defaults["tie_word_embeddings"]
                return defaults | flat
        raise unsupported(f"the text model {quoted(kind)}", "mistral", "ministral3")
