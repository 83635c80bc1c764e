"""The keys of config.json that Llama and its relatives share, and the sizes that follow."""

import functools
from collections.abc import Callable, Sized
from typing import ClassVar

import msgspec

from tokenmill.checkpoint.messages import quoted
from tokenmill.models.definition import (
    Aliases,
    Config,
    Count,
    Epsilon,
    GGUFArchitectures,
    Length,
    Width,
    activation_named,
    check_head_size,
    unsupported,
)
from tokenmill.models.experts import Mixture
from tokenmill.models.rope import Fraction, RopeSettings, Scaling, Theta, Unscaled, normalize_rope

FULL, SLIDING = "full_attention", "sliding_attention"
_MAX_QUERY_HEADS_PER_KV_HEAD = 96
# People expect a subclass to change a pass through these names, but no pass reads them.
_UNREAD_NAMES = (
    *("layer", "norm", "attention", "mlp", "qkv", "gate_and_up", "norm_weight", "qkv_bias"),
    *("window", "slides", "slides_by_default", "rope_settings", "rope_with", "may_rotate_in_part"),
    *("embedding_scale", "score_scale", "score_soft_cap", "logit_soft_cap", "norms_heads"),
    *("decoder_names", "head_names"),
)


class Decoder(msgspec.Struct, frozen=True, kw_only=True):
    """Settings alone, with Llama's defaults. Each family adds its own forward pass."""

    architecture: ClassVar[str]
    model_type: ClassVar[str]
    aliases: ClassVar[Aliases] = ()
    gguf: ClassVar[GGUFArchitectures] = ()
    supports_partial_rope: ClassVar[bool] = False

    vocab_size: Width = 32000
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Width | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    max_position_embeddings: Length = 2048
    original_max_position_embeddings: Length | None = None
    rope_theta: Theta = 10000.0
    rope_scaling: Scaling | None = None
    partial_rotary_factor: Fraction | None = None

    def __init_subclass__(cls) -> None:
        """Refuses an override that one of our passes would leave unused, with wrong answers."""
        passes = (vars(base).get("record") for base in cls.__mro__[1:] if issubclass(base, Decoder))
        if any(each and each.__module__.startswith("tokenmill.") for each in passes):
            for name in filter(functools.partial(hasattr, cls), _UNREAD_NAMES):
                raise TypeError(
                    f"{cls.__name__} defines {name}, which the pass that it inherits never reads. "
                    "Subclass Decoder and write `record`, as docs/adding-a-model.md shows."
                )

    @property
    def width(self) -> int:
        return self.hidden_size

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        kv_width = (self.num_key_value_heads or self.num_attention_heads) * self.head_size
        return self.num_attention_heads * self.head_size, kv_width, kv_width

    @property
    def rotation(self) -> RopeSettings:
        return RopeSettings(
            theta=self.rope_theta,
            scaling=self.rope_scaling or Unscaled(),
            columns=int(self.head_size * (self.partial_rotary_factor or 1)),
            max_position_embeddings=self.max_position_embeddings,
            original_max_position_embeddings=self.original_max_position_embeddings,
        )

    @property
    def max_positions(self) -> int:
        return self.rotation.max_positions

    def windows(self) -> list[int | None]:
        """Each layer's sliding window, or None where it sees the whole context."""
        return [None] * self.num_hidden_layers

    def mixture_in(self, layer: int) -> Mixture | None:
        """The layer's experts, if it has any."""
        return None

    def sliding_layers(
        self, layer_types: tuple[str, ...] | None, default: Callable[[int], bool]
    ) -> list[bool]:
        """Whether each layer slides, by `layer_types` or else by the family's default rule."""
        return self.layers_of_type(SLIDING, layer_types, default)

    def layers_of_type(
        self, kind: str, layer_types: tuple[str, ...] | None, default: Callable[[int], bool]
    ) -> list[bool]:
        """The same for any family whose layers are of one `kind` or else have full attention."""
        layers = range(self.num_hidden_layers)
        if layer_types is None:
            return [default(layer) for layer in layers]
        self.check_covers_layers("layer_types", layer_types)
        for layer_type in layer_types:
            if layer_type not in (FULL, kind):
                raise unsupported(f"the layer type {quoted(layer_type)}", FULL, kind)
        return [layer_types[layer] == kind for layer in layers]

    def check_covers_layers(self, name: str, values: Sized | None) -> None:
        if values is not None and len(values) < self.num_hidden_layers:
            raise ValueError(f"{name} has {len(values)} values for {self.num_hidden_layers} layers")

    @classmethod
    def respell(cls, config: Config) -> Config:
        if "num_experts" in config:  # transformers reads both names, and writes the other.
            config = config | {"num_local_experts": config["num_experts"]}
        return normalize_rope(config)

    def __post_init__(self) -> None:
        check_head_size(self.head_size)
        activation_named(self.hidden_act)
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        query_width, kv_width, _ = self.qkv_widths
        if (sharing := query_width // kv_width) > _MAX_QUERY_HEADS_PER_KV_HEAD:
            raise unsupported(
                f"a KV head shared by {sharing} query heads",
                f"up to {_MAX_QUERY_HEADS_PER_KV_HEAD}",
            )
        if self.partial_rotary_factor not in (None, 1) and not self.supports_partial_rope:
            raise unsupported(f"partial_rotary_factor {self.partial_rotary_factor:g}", "1")
        self.rotation.check()
        self.windows()  # It raises for bad layer types.
        for layer in range(self.num_hidden_layers):
            self.mixture_in(layer)
