"""GPT-2: learned positions, layer norms, biases everywhere, and matrices stored transposed."""

import math
from typing import ClassVar

import msgspec

from tokenmill.exceptions import ModelLoadError
from tokenmill.models.builder import Builder, columns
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
)
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings
from tokenmill.models.module import Module, Projection
from tokenmill.models.ops import Columns

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def _gguf_settings(settings: Settings) -> Config:
    return {
        "n_positions": settings.take("context_length", Length),
        "n_embd": settings.take("embedding_length", Width),
        "n_inner": settings.take("feed_forward_length", Width),
        "n_layer": settings.take("block_count", Count),
        "n_head": settings.take("attention.head_count", Count),
        "layer_norm_epsilon": settings.take("attention.layer_norm_epsilon", Epsilon),
    }


_NAMES = (
    names.weights(token_embd="wte", position_embd="wpe", output="lm_head")
    | names.weights_and_biases(output_norm="ln_f")
    | names.in_layers(
        names.weights_and_biases(
            attn_norm="ln_1",
            attn_qkv="attn.c_attn",
            attn_output="attn.c_proj",
            ffn_norm="ln_2",
            ffn_up="mlp.c_fc",
            ffn_down="mlp.c_proj",
        ),
        layers="h",
    )
)


class GPT2(msgspec.Struct, frozen=True, kw_only=True):
    architecture = "GPT2LMHeadModel"
    model_type = "gpt2"
    aliases: ClassVar[Aliases] = ()
    gguf: ClassVar[GGUFArchitectures] = (Architecture("gpt2", model_type, _gguf_settings, _NAMES),)

    vocab_size: Width = 50257
    n_positions: Length = 1024
    n_embd: Width = 768
    n_inner: Width | None = None
    n_layer: Count = 12
    n_head: Count = 12
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        if max_model_len > self.n_positions:
            raise ModelLoadError(
                f"max_model_len is {max_model_len}, but the model has learned only "
                f"{self.n_positions} positions."
            )
        width, inner = self.n_embd, self.n_inner or 4 * self.n_embd
        activation = activation_named(self.activation_function)
        decoder = root.first_of(("transformer", ""))
        table = decoder.wte.matrix(self.vocab_size, width)

        x = builder.embed(table)
        builder.add_positions(x, decoder.wpe.matrix(self.n_positions, width))
        for index, w in decoder.h.numbered(self.n_layer):
            qkv = builder.linear(
                self.norm(builder, x, w.ln_1), _conv1d(w.attn.c_attn, 3 * width, width)
            )
            q, k, v = columns(qkv, width, width, width)
            mixed = builder.attention(q, k, v, self.head_size, self.score_scale(index))
            builder.linear(mixed, _conv1d(w.attn.c_proj, width, width), add_to=x)
            normed = self.norm(builder, x, w.ln_2)
            hidden = builder.linear(
                normed, _conv1d(w.mlp.c_fc, inner, width), activation=activation
            )
            builder.linear(hidden, _conv1d(w.mlp.c_proj, width, inner), add_to=x)
        head = root.lm_head.head(table, tied=self.tie_word_embeddings)
        builder.logits(self.norm(builder, x, decoder.ln_f), head)

    def norm(self, builder: Builder, x: Columns, w: Module) -> Columns:
        weight, bias = w.vector(x.width), w.vector(x.width, "bias")
        return builder.layer_norm(x, weight, bias, self.layer_norm_epsilon)

    def score_scale(self, layer: int) -> float:
        scale = 1 / math.sqrt(self.head_size) if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def width(self) -> int:
        return self.n_embd

    @property
    def max_positions(self) -> int:
        return self.n_positions

    @classmethod
    def respell(cls, config: Config) -> Config:
        return config | {name: config[alias] for alias, name in _ALIASES.items() if alias in config}

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd is not a multiple of n_head")
        if self.add_cross_attention:
            raise ValueError("add_cross_attention is not supported: it needs an encoder")
        check_head_size(self.head_size)
        activation_named(self.activation_function)


def _conv1d(w: Module, outputs: int, inputs: int) -> Projection:
    return w.projection(outputs, inputs, bias=True, transposed=True)
