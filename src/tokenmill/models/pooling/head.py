"""What follows a pooling model's last layer: the choice of it, and its ops."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.protocol import Checkpoint
from tokenmill.checkpoint.safetensors_checkpoint import SafetensorsCheckpoint
from tokenmill.checkpoint.sentence_transformers import Modules, read_modules
from tokenmill.checkpoint.source import ModelSource
from tokenmill.models.builder import Builder, Sight
from tokenmill.models.definition import Definition, unsupported
from tokenmill.models.module import Module, Projection
from tokenmill.models.ops import Activation, Columns
from tokenmill.models.pooling.encoder import Encoder
from tokenmill.models.pooling.pooler import (
    HeadSettings,
    Pooler,
    PoolingOptions,
    classifier_activation,
    pooling_type_of,
)

_DENSE_ACTIVATIONS = {"Identity": Activation.NONE, "Tanh": Activation.TANH, "GELU": Activation.GELU}
_GGUF_DENSE = ("dense_2", "dense_3")


@dataclass(frozen=True)
class Head:
    pooler: Pooler
    modules: Modules
    sight: Sight
    dense: tuple[tuple[Projection, Activation], ...]
    score_tokens: tuple[int, ...]  # Whose logits are the output, if it is those of some tokens.

    def record(self, builder: Builder, definition: Definition, root: Module) -> None:
        """After the family's forward pass."""
        x, pooler = builder.last_hidden, self.pooler
        if pooler.pooling_type in ("MEAN", "MAX"):
            builder.pool(x, maximum=pooler.pooling_type == "MAX")
        if self.score_tokens:
            x = builder.logits_of(x, self.score_tokens)
        elif pooler.labels and isinstance(definition, Encoder):
            x = definition.classify(builder, root, x, pooler.size)
        elif pooler.labels:
            score = root.score.projection(pooler.size, x.width, bias=root.score.has("bias"))
            x = builder.linear(x, score, exact=True)
        else:
            x = self._project(builder, root, x)
        builder.vectors(x)

    def _project(self, builder: Builder, root: Module, x: Columns) -> Columns:
        for projection, activation in self.dense:
            x = builder.linear(x, projection, activation=activation)
        for w in filter(Module.exists, map(root.child, () if self.dense else _GGUF_DENSE)):
            x = builder.linear(x, w.projection(w.num_outputs(), x.width))
        return x


def choose_head(
    source: ModelSource,
    definition: Definition,
    settings: HeadSettings,
    options: PoolingOptions,
    open_checkpoint: Callable[[], Checkpoint],
) -> Head:
    """Raises ValueError for settings that cannot run."""
    modules = read_modules(source)
    tokens, subtracts = _score_tokens(source, settings, modules, definition.vocab_size)
    has_classifier = bool(tokens) or settings.classifies
    classifies = has_classifier if options.task is None else options.task == "classify"
    sees_both_ways = isinstance(definition, Encoder) or settings.sees_both_ways
    if isinstance(definition, Encoder):
        usual_type = definition.pooling_type(classifies)
    else:
        usual_type = "MEAN" if sees_both_ways else "LAST"
    pooling_type = options.pooling_type or pooling_type_of(modules) or settings.pooling_type
    pooling_type = pooling_type or usual_type
    # Only the last position's vector can come from a cache.
    sight = Sight.CACHED if pooling_type == "LAST" else Sight.BACKWARD
    pooler = Pooler(
        tasks=("token_embed", "embed")
        if options.task == "token_embed"
        else ("embed", "token_embed"),
        pooling_type=pooling_type,
        size=definition.width,
        activation="normalize",
        use_activation=modules.normalizes,
        dimensions=options.dimensions or modules.truncate_dim,
        is_matryoshka=bool(
            settings.is_matryoshka or settings.matryoshka_dimensions or modules.truncate_dim
        ),
        matryoshka_dimensions=tuple(settings.matryoshka_dimensions or ()) or None,
        prompts=modules.prompts,
        default_prompt_name=modules.default_prompt_name,
        pools_prompt=modules.pools_prompt,
    )
    dense = () if classifies else _dense_layers(source, modules, pooler.size)
    if classifies:
        # llama.cpp's converter keeps the logits of these two tokens for Qwen3-Reranker.
        subtracts = subtracts or (settings.has_classifier and settings.labels == ("yes", "no"))
        labels = tuple(f"LABEL_{index}" for index in range(len(tokens))) or settings.labels
        pooler = dataclasses.replace(
            pooler,
            tasks=("classify",),
            size=len(labels),
            labels=labels[:1] if subtracts else labels,
            subtracts=subtracts,
            activation=classifier_activation(settings, modules, 1 if subtracts else len(labels)),
            use_activation=True,
            logit_mean=options.logit_mean or 0.0,
            logit_sigma=options.logit_sigma or 1.0,
            templates_pairs=not isinstance(definition, Encoder),
        )
    elif dense:
        pooler = dataclasses.replace(pooler, size=dense[-1][0].matrix.outputs)
    elif source.gguf() and (last := Module(open_checkpoint()).child(_GGUF_DENSE[-1])).exists():
        pooler = dataclasses.replace(pooler, size=last.num_outputs())
    if options.use_activation is not None:
        pooler = dataclasses.replace(pooler, use_activation=options.use_activation)
    if pooler.dimensions and (fault := pooler.dimensions_fault(pooler.dimensions)):
        raise ValueError(f"dimensions must be {fault}")
    sight = Sight.BOTH_WAYS if sees_both_ways else sight
    return Head(pooler, modules, sight, dense, tokens if classifies else ())


def _score_tokens(
    source: ModelSource, settings: HeadSettings, modules: Modules, vocab_size: int
) -> tuple[tuple[int, ...], bool]:
    """The tokens whose logits score a text, and whether the second is taken from the first."""
    if settings.classifier_from_token:
        vocabulary = source.tokenizer_loader()().get_vocab()
        for name in set(settings.classifier_from_token) - vocabulary.keys():
            raise ValueError(f"classifier_from_token has {quoted(name)}, which is not a token")
        tokens = tuple(vocabulary[name] for name in settings.classifier_from_token)
        subtracts = settings.is_original_qwen3_reranker or settings.method == "from_2_way_softmax"
        if subtracts and len(tokens) != 2:
            raise ValueError("classifier_from_token must have two tokens, for no and yes")
        tokens = tokens[::-1] if subtracts else tokens
    elif score := modules.logit_score:
        tokens = tuple(
            id_ for id_ in (score.true_token_id, score.false_token_id) if id_ is not None
        )
        subtracts = len(tokens) == 2
    else:
        return (), False
    if max(tokens) >= vocab_size:
        raise ValueError(f"the score's token {max(tokens)} is outside the vocabulary")
    return tokens, subtracts


def _dense_layers(
    source: ModelSource, modules: Modules, width: int
) -> tuple[tuple[Projection, Activation], ...]:
    layers = []
    for folder, dense in modules.dense.items():
        if (name := dense.activation_function.rpartition(".")[2]) not in _DENSE_ACTIVATIONS:
            raise unsupported(
                f"the activation {quoted(name)} of a Dense module", *_DENSE_ACTIVATIONS
            )
        weights = SafetensorsCheckpoint(source.name, [source.file(f"{folder}/model.safetensors")])
        projection = Module(weights).linear.projection(dense.out_features, width, bias=dense.bias)
        layers.append((projection, _DENSE_ACTIVATIONS[name]))
        width = dense.out_features
    return tuple(layers)
