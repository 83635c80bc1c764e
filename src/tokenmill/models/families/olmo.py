"""OLMo 3."""

import dataclasses

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Config, Epsilon, Length, Width
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, decoder_config, layer_types
from tokenmill.models.module import Module
from tokenmill.models.rope import RopeSettings, Scaling, Theta, Unscaled, normalize_rope_by_type


def _gguf_settings(settings: Settings) -> Config:
    config = decoder_config(settings)
    window = settings.take_unless_off("attention.sliding_window", Length)
    return config | {
        "sliding_window": window,
        "layer_types": layer_types(settings, config["num_hidden_layers"], window, period=4),
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, None),
    }


_NAMES = names.without(names.SANDWICH | names.HEAD_NORMS, "attn_norm", "ffn_norm")


class Olmo3(Decoder, frozen=True, kw_only=True):
    """Norms follow each branch, and span all heads of the queries and of the keys.

    A RoPE scaling applies only to the layers that see the whole context.
    """

    architecture = "Olmo3ForCausalLM"
    model_type = "olmo3"
    gguf = (Architecture("olmo2", model_type, _gguf_settings, _NAMES),)

    vocab_size: Width = 50304
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Length | None = 4096
    layer_types: tuple[str, ...] | None = None
    rope_theta: Theta = 500000.0
    rope_local_base_freq: Theta | None = None  # These two come only from rope_parameters.
    rope_local_scaling: Scaling | None = None

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, model = Blocks(builder, self), root.first_of(("model", ""))
        global_rope = self.rotation.rope(max_model_len)
        local_rope = self.local_rotation.rope(max_model_len)
        local, windows = self.local_layers(), self.windows()

        x = m.embed(model.embed_tokens)
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            q, k, v = m.qkv(x, w.self_attn)
            q, k = m.norm(q, w.self_attn.q_norm), m.norm(k, w.self_attn.k_norm)
            rope = local_rope if local[layer] else global_rope
            mixed = m.attention(q, k, v, rope, windows[layer])
            attended = m.attention_output(mixed, w.self_attn.o_proj)
            m.norm(attended, w.post_attention_layernorm, add_to=x)
            m.norm(m.mlp(x, w.mlp), w.post_feedforward_layernorm, add_to=x)
        m.logits(m.norm(x, model.norm), root.lm_head, model.embed_tokens)

    def local_layers(self) -> list[bool]:
        return self.sliding_layers(self.layer_types, default=lambda layer: layer % 4 != 3)

    def windows(self) -> list[int | None]:
        return [self.sliding_window if slides else None for slides in self.local_layers()]

    @property
    def local_rotation(self) -> RopeSettings:
        theta = self.rope_local_base_freq or self.rope_theta
        scaling = self.rope_local_scaling or Unscaled()
        return dataclasses.replace(self.rotation, theta=theta, scaling=scaling)

    @classmethod
    def respell(cls, config: Config) -> Config:
        return normalize_rope_by_type(config)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.local_rotation.check()
