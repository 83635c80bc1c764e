"""nomic-bert: BERT with RoPE and a gated MLP, and no biases but those of its norms."""

import math
from typing import Literal

from tokenmill.models.builder import Builder, columns
from tokenmill.models.definition import Config, Count, Epsilon, Length, Width, activation_named
from tokenmill.models.encoder import Encoder
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, encoder_config
from tokenmill.models.module import Module
from tokenmill.models.ops import Columns
from tokenmill.models.rope import Theta, Unscaled, normalize_rope

# The published configs use GPT-2's keys.
_RENAMED = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}


def _gguf_settings(settings: Settings) -> Config:
    return encoder_config(settings) | {"rope_theta": settings.take("rope.freq_base", Theta)}


_NAMES = (
    names.EMBEDDINGS
    | names.weights_and_biases(token_embd_norm="emb_ln")
    | names.in_layers(
        names.weights(attn_qkv="attn.Wqkv", attn_output="attn.out_proj")
        | names.weights(ffn_up="mlp.fc11", ffn_gate="mlp.fc12", ffn_down="mlp.fc2")
        | names.weights_and_biases(attn_output_norm="norm1", layer_output_norm="norm2"),
        layers="encoder.layers",
    )
)


class NomicBert(Encoder, frozen=True, kw_only=True):
    architecture = "NomicBertModel"
    model_type = "nomic_bert"
    gguf = (Architecture("nomic-bert", model_type, _gguf_settings, _NAMES),)

    vocab_size: Width = 30528
    intermediate_size: Width = 3072
    hidden_act: str = "silu"
    layer_norm_eps: Epsilon = 1e-12
    max_position_embeddings: Length = 2048
    type_vocab_size: Count = 2
    rope_theta: Theta = 1000.0
    rope_scaling: Unscaled | None = None
    # The maker's own code has these variants too.
    activation_function: Literal["swiglu"] = "swiglu"
    prenorm: Literal[False] = False
    moe_every_n_layers: Literal[0] = 0
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_fraction: float = 1.0

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        model, width = root.first_of(("nomic_bert", "bert", "")), self.hidden_size
        rope, scale = (
            self.rotation(self.rope_theta).rope(max_model_len),
            1 / math.sqrt(self.head_size),
        )
        activation = activation_named(self.hidden_act)

        def norm(x: Columns, w: Module) -> Columns:
            return builder.layer_norm(
                x, w.vector(width), w.vector(width, "bias"), self.layer_norm_eps
            )

        w = model.embeddings
        x = builder.embed(w.word_embeddings.matrix(self.vocab_size, width))
        builder.add_token_types(x, w.token_type_embeddings.matrix(self.type_vocab_size, width))
        x = norm(x, model.emb_ln)
        for _, w in model.encoder.layers.numbered(self.num_hidden_layers):
            qkv = builder.linear(x, w.attn.Wqkv.projection(3 * width, width))
            q, k, v = columns(qkv, width, width, width)
            mixed = builder.attention(q, k, v, self.head_size, scale, rope)
            builder.linear(mixed, w.attn.out_proj.projection(width, width), add_to=x)
            x = norm(x, w.norm1)
            pair = (
                each.projection(self.intermediate_size, width) for each in (w.mlp.fc12, w.mlp.fc11)
            )
            hidden = builder.linear(x, *pair, activation=activation, gated=True)
            builder.linear(hidden, w.mlp.fc2.projection(width, hidden.width), add_to=x)
            x = norm(x, w.norm2)
        builder.end_with(x)

    def pooling_type(self, classifies: bool) -> str:
        return "MEAN"

    @classmethod
    def respell(cls, config: Config) -> Config:
        renamed = {name: config[key] for key, name in _RENAMED.items() if config.get(key)}
        return normalize_rope(config | renamed)

    def __post_init__(self) -> None:
        super().__post_init__()
        activation_named(self.hidden_act)
        if self.rotary_emb_fraction != 1:
            raise ValueError("rotary_emb_fraction is not 1")
