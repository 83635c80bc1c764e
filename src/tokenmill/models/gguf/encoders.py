"""The settings of the architectures that only pool."""

from tokenmill.models.definition import Config, Count, Epsilon, Length, Width
from tokenmill.models.gguf import dense
from tokenmill.models.gguf.settings import Settings
from tokenmill.models.rope import Theta

_POOLING_TYPES = {0: None, 1: "MEAN", 2: "CLS", 3: "LAST", 4: None}
_RANK = 4


def head_config(settings: Settings) -> Config:
    """The keys of `HeadSettings`, which a file of any architecture may have."""
    kind = settings.take("pooling_type", int, 0)
    if kind not in _POOLING_TYPES:
        raise ValueError(f"pooling_type {kind} is not supported")
    labels = settings.take("classifier.output_labels", list[str], [])
    output = settings.tensors.get("cls.output.weight")
    return {
        "pooling_type": _POOLING_TYPES[kind],
        "has_classifier": kind == _RANK or output is not None,
        "id2label": dict(enumerate(labels)),
        "num_labels": output.shape[0] if output and len(output.shape) == 2 else 1,
        "is_causal": settings.take("attention.causal", bool, True),
    }


def bert(settings: Settings) -> Config:
    """RoBERTa and XLM-R too, since the converter drops the positions that they skip."""
    types = settings.tensors.get("token_types.weight")
    epsilon = settings.take("attention.layer_norm_epsilon", Epsilon)
    heads = settings.take("attention.head_count", Count)
    if settings.take("attention.head_count_kv", Count, heads) != heads:
        raise ValueError("attention.head_count_kv differs from attention.head_count")
    return {
        "hidden_size": settings.take("embedding_length", Width),
        "intermediate_size": settings.take("feed_forward_length", Width),
        "num_hidden_layers": settings.take("block_count", Count),
        "num_attention_heads": heads,
        "max_position_embeddings": settings.take("context_length", Length),
        "type_vocab_size": types.shape[0] if types and len(types.shape) == 2 else 1,
        "layer_norm_eps": epsilon,
        "norm_eps": epsilon,
    }


def nomic_bert(settings: Settings) -> Config:
    return bert(settings) | {"rope_theta": settings.take("rope.freq_base", Theta)}


def modern_bert(settings: Settings) -> Config:
    settings.take("attention.layer_norm_rms_epsilon", Epsilon, None)  # The same value again.
    if settings.take("rope.scaling.type", str, "none") != "none":
        raise ValueError("rope.scaling.type is not 'none'")
    return bert(settings) | {
        "hidden_activation": settings.take("hidden_activation", str, "gelu"),
        "local_attention": settings.take("attention.sliding_window", Length),
        "global_attn_every_n_layers": settings.take("attention.sliding_window_pattern", Count, 3),
        "rope_theta": settings.take("rope.freq_base", Theta),
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, 10000.0),
        "classifier_pooling": "mean",  # As llama.cpp has it.
    }


def gemma_embedding(settings: Settings) -> Config:
    if not {"dense_2.weight", "dense_3.weight"} <= settings.tensors.keys():
        raise ValueError(
            "EmbeddingGemma's layers dense_2 and dense_3 are missing, so its vectors would be "
            "wrong. Take them from the original model with --hf-config-path, or use a file that "
            "was converted with --sentence-transformers-dense-modules"
        )
    for key in ("dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out"):
        settings.take(key, Width, None)  # The tensors have these sizes.
    return dense.gemma3(settings) | {"is_causal": False}
