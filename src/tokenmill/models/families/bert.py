"""BERT, RoBERTa and XLM-R: a layer norm follows each residual sum."""

import math
from typing import ClassVar, Literal

from tokenmill.models.builder import Builder, columns
from tokenmill.models.definition import (
    Count,
    Epsilon,
    GGUFArchitectures,
    Index,
    Width,
    activation_named,
)
from tokenmill.models.encoder import Encoder
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import encoder_config
from tokenmill.models.module import Module
from tokenmill.models.ops import Activation, Columns

_NAMES = (
    names.EMBEDDINGS
    | names.weights(position_embd="embeddings.position_embeddings")
    | names.weights_and_biases(token_embd_norm="embeddings.LayerNorm", cls="pooler.dense")
    | names.weights_and_biases(**{"cls.output": "classifier"})
    | names.in_layers(
        names.weights_and_biases(
            attn_q="attention.self.query",
            attn_k="attention.self.key",
            attn_v="attention.self.value",
            attn_output="attention.output.dense",
            attn_output_norm="attention.output.LayerNorm",
            ffn_up="intermediate.dense",
            ffn_down="output.dense",
            layer_output_norm="output.LayerNorm",
        ),
        layers="encoder.layer",
    )
)


class Bert(Encoder, frozen=True, kw_only=True):
    architecture = "BertModel"
    model_type = "bert"
    # RoBERTa and XLM-R are converted to this too, without the positions that they skip.
    gguf: ClassVar[GGUFArchitectures] = (Architecture("bert", model_type, encoder_config, _NAMES),)

    vocab_size: Width = 30522
    intermediate_size: Width = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        model, width = root.first_of(("bert", "roberta", "")), self.hidden_size
        activation, scale = activation_named(self.hidden_act), 1 / math.sqrt(self.head_size)

        def norm(x: Columns, w: Module) -> Columns:
            # The first checkpoints have these older names.
            names = ("gamma", "beta") if w.has("gamma") else ("weight", "bias")
            weight, bias = (w.vector(width, name) for name in names)
            return builder.layer_norm(x, weight, bias, self.layer_norm_eps)

        w = model.embeddings
        x = builder.embed(w.word_embeddings.matrix(self.vocab_size, width))
        builder.add_token_types(x, w.token_type_embeddings.matrix(self.type_vocab_size, width))
        positions = w.position_embeddings.matrix(self.max_position_embeddings, width)
        builder.add_positions(x, positions, self.padding)
        x = norm(x, w.LayerNorm)
        for _, w in model.encoder.layer.numbered(self.num_hidden_layers):
            own, output = w.attention.self, w.attention.output
            parts = (
                each.projection(width, width, bias=True) for each in (own.query, own.key, own.value)
            )
            q, k, v = columns(builder.linear(x, *parts), width, width, width)
            mixed = builder.attention(q, k, v, self.head_size, scale)
            builder.linear(mixed, output.dense.projection(width, width, bias=True), add_to=x)
            x = norm(x, output.LayerNorm)
            up = w.intermediate.dense.projection(self.intermediate_size, width, bias=True)
            hidden = builder.linear(x, up, activation=activation)
            builder.linear(
                hidden, w.output.dense.projection(width, hidden.width, bias=True), add_to=x
            )
            x = norm(x, w.output.LayerNorm)
        builder.end_with(x)

    def classify(self, builder: Builder, root: Module, x: Columns, num_labels: int) -> Columns:
        if root.classifier.dense.exists():  # RoBERTa's names.
            dense, output = root.classifier.dense, root.classifier.out_proj
        else:
            dense, output = root.first_of(("bert", "")).pooler.dense, root.classifier
        first = dense.projection(x.width, x.width, bias=True)
        x = builder.linear(x, first, activation=Activation.TANH, exact=True)
        return builder.linear(x, output.projection(num_labels, x.width, bias=True), exact=True)

    @property
    def padding(self) -> int | None:
        return None

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings - (0 if self.padding is None else self.padding + 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        activation_named(self.hidden_act)
        if self.max_positions < 2:
            raise ValueError("pad_token_id leaves no room in max_position_embeddings")


class Roberta(Bert, frozen=True, kw_only=True):
    architecture = "RobertaModel"
    model_type = "roberta"
    gguf = ()

    vocab_size: Width = 50265
    pad_token_id: Index = 1

    @property
    def padding(self) -> int:
        return self.pad_token_id


class XlmRoberta(Bert, frozen=True, kw_only=True):
    architecture = "XLMRobertaModel"
    model_type = "xlm-roberta"
    gguf = ()

    pad_token_id: Index = 1

    @property
    def padding(self) -> int:
        return self.pad_token_id
