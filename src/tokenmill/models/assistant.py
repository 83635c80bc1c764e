"""Gemma 4's assistants: checkpoints of their own that are drafting heads.

Their layers have only queries, which attend to the last layer of their kind in the target's cache.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import msgspec
import numpy as np

from tokenmill.checkpoint.protocol import Checkpoint, find_tensor
from tokenmill.checkpoint.quantization import check_quantization
from tokenmill.checkpoint.source import ModelSource
from tokenmill.checkpoint.tensors import Matrix
from tokenmill.models import ops
from tokenmill.models.blocks import Blocks
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Config, Count, Epsilon, Width, text_settings
from tokenmill.models.families import ASSISTANTS
from tokenmill.models.families.gemma4 import Gemma4
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.checkpoint import GGUFCheckpoint, vocab_size
from tokenmill.models.gguf.settings import Settings, layer_types
from tokenmill.models.head_builder import HeadBuilder
from tokenmill.models.module import Module
from tokenmill.models.ops import Columns, DraftHead, Program, Rope

_TOKEN_ORDER = "masked_embedding.token_ordering"
_TOKEN_GROUPS = "masked_embedding.token_groups"  # ik_llama.cpp keeps each token's group instead.
_ID_TYPES = {"I64": "<i8", "I32": "<i4"}


def _gguf_settings(settings: Settings) -> Config:
    """Only the shapes. The window and the rotations are the target's."""
    kv_heads = settings.take_for_each_layer("attention.head_count_kv", Count)
    types = layer_types(settings, len(kv_heads), window=1, period=len(kv_heads))
    sizes = {
        "full_attention": settings.take("attention.key_length", Width),
        "sliding_attention": settings.take("attention.key_length_swa", Width),
    }
    centroids = next((it for name, it in settings.tensors.items() if "centroids" in name), None)
    return {
        "hidden_size": settings.take("embedding_length", Width),
        "intermediate_size": settings.take_for_all_layers("feed_forward_length", Width),
        "num_hidden_layers": len(kv_heads),
        "num_attention_heads": settings.take_for_all_layers("attention.head_count", Count),
        "num_key_value_heads": 1,
        "rms_norm_eps": settings.take("attention.layer_norm_rms_epsilon", Epsilon),
        "layer_types": types,
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": heads}
            for layer, (kind, heads) in enumerate(zip(types, kv_heads, strict=False))
        },
        "backbone_hidden_size": settings.take("backbone_embedding_length", Width, None)
        or settings.take("embedding_length_out", Width),
        "use_ordered_embeddings": centroids is not None,
        "num_centroids": centroids.shape[0] if centroids else 1,
        "centroid_intermediate_top_k": settings.take_unless_off("centroid_top_k", Width) or 32,
    }


_LAYERS = (
    names.SANDWICH
    | names.HEAD_NORMS
    | names.in_layers({"layer_output_scale.weight": "layer_scalar"})
)
# llama.cpp's converter leaves the centroids out, but some files have them. The rest score all ids.
_LLAMA_CPP = {
    "nextn.pre_projection.weight": "pre_projection.weight",
    "nextn.post_projection.weight": "post_projection.weight",
    "masked_embd_centroids.weight": "masked_embedding.centroids.weight",
    "masked_embd_ordering": _TOKEN_ORDER,
}
_IK_LLAMA_CPP = names.weights(
    mtp_pre_proj="pre_projection",
    mtp_post_proj="post_projection",
    mtp_centroids="masked_embedding.centroids",
) | {"mtp_token_ordering.weight": _TOKEN_GROUPS}
_ARCHITECTURES = (
    Architecture("gemma4-assistant", "gemma4_assistant", _gguf_settings, _LAYERS | _LLAMA_CPP),
    Architecture("gemma4_mtp", "gemma4_assistant", _gguf_settings, _LAYERS | _IK_LLAMA_CPP),
)


class _HeadSettings(msgspec.Struct, frozen=True):
    backbone_hidden_size: Width = 1536
    use_ordered_embeddings: bool = False
    num_centroids: Width = 2048
    centroid_intermediate_top_k: Width = 32


class _CachedLayer(NamedTuple):
    """Of the target."""

    number: int
    num_heads: int
    head_size: int
    rope: Rope
    window: int | None


def is_assistant(source: ModelSource) -> bool:
    if file := source.gguf():
        return file.metadata.get("general.architecture") in ASSISTANTS
    return source.config().get("model_type") in ASSISTANTS


class Assistant(NamedTuple):
    source: ModelSource
    text: Gemma4
    settings: _HeadSettings
    architecture: Architecture | None  # Of a GGUF file.

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        """Needs no safetensors yet. Like `record`, it raises ValueError with the cause."""
        if not is_assistant(source):
            raise ValueError("it is no assistant of Gemma 4")
        architecture = None
        if file := source.gguf():
            architecture = next(each for each in _ARCHITECTURES if each.fits(file))
            config = architecture.translate(
                Settings(file.metadata, file.tensors, architecture.name)
            )
            config["vocab_size"] = vocab_size(file)
        else:
            check_quantization(source.config())
            config = Gemma4.respell(text_settings(source.config()))
        # Gemma4 would look for the layers that these share among the assistant's own.
        unshared = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        unshared["vocab_size_per_layer_input"] = 1
        text = msgspec.convert(config | unshared, Gemma4)
        return cls(source, text, msgspec.convert(config, _HeadSettings), architecture)

    def record(self, target: Program) -> DraftHead:
        """`target` is a Gemma 4. Weights are fetched only once the shapes are known to match."""
        builder, text, cached = HeadBuilder(target), self.text, _last_layers(target)
        table = builder.target_table
        self._check_matches(table.table, cached)
        checkpoint, width = self._checkpoint(), table.table.inputs
        root = Module(checkpoint)

        both, (embedded, hidden) = builder.joined(width, width)
        builder.copy(builder.embed(table.table, table.scale), embedded)
        builder.copy(builder.read_hidden(width), hidden)
        x = builder.linear(both, root.pre_projection.projection(text.hidden_size, both.width))
        for (_, w), local, settings in zip(
            root.model.layers.numbered(text.num_hidden_layers),
            text.local_layers(),
            text.layer_settings(),
            strict=True,
        ):
            _record_layer(builder, settings, x, w, cached[local])
        x = Blocks(builder, text).norm(x, root.model.norm)
        builder.keep_hidden(builder.linear(x, root.post_projection.projection(width, x.width)))

        own_table = root.model.embed_tokens.matrix(text.vocab_size, x.width)
        head = root.lm_head.head(own_table, tied=text.tie_word_embeddings)
        if self.settings.use_ordered_embeddings:
            self._record_centroids(builder, x, head, checkpoint)
        else:  # This head is so narrow that leaving tokens out would save less than it loses.
            builder.logits(x, head)
        return DraftHead(builder.finish())

    def _check_matches(self, table: Matrix, cached: dict[bool, _CachedLayer]) -> None:
        pairs = [
            ("a width", self.settings.backbone_hidden_size, table.inputs),
            ("a vocabulary", self.text.vocab_size, table.outputs),
        ]
        for local, own in zip(self.text.local_layers(), self.text.layer_settings(), strict=True):
            kind = "sliding" if local else "full"
            if local not in cached:
                raise ValueError(f"it reads {kind} attention, which this model does not have")
            num_heads = own.qkv_widths[1] // own.head_size
            pairs.append((f"a {kind} head size", own.head_size, cached[local].head_size))
            pairs.append((f"a count of {kind} KV heads", num_heads, cached[local].num_heads))
        for what, wanted, found in pairs:
            if wanted != found:
                raise ValueError(f"it was made for a model with {what} of {wanted}, not {found}")

    def _checkpoint(self) -> Checkpoint:
        if self.architecture and (file := self.source.gguf()):
            return GGUFCheckpoint(self.source.name, "GGUF header", file, self.architecture, 0)
        return self.source.weights()

    def _record_centroids(
        self, builder: HeadBuilder, x: Columns, head: Matrix, checkpoint: Checkpoint
    ) -> None:
        count, top_k = self.settings.num_centroids, self.settings.centroid_intermediate_top_k
        if head.outputs % count or top_k > count:
            raise ValueError(f"{top_k} of {count} centroids do not fit its vocabulary")
        tokens = _tokens_by_group(checkpoint, head.outputs)
        centroids = Module(checkpoint).masked_embedding.centroids.projection(count, x.width)
        scores = builder.linear(x, centroids)
        head = replace(head, order=tokens.astype(np.int32).tobytes())
        builder.centroid_logits(x, scores, head, tokens.astype(np.float32), top_k)


def _record_layer(
    builder: HeadBuilder, settings: Decoder, x: Columns, w: Module, cached: _CachedLayer
) -> None:
    m, attention = Blocks(builder, settings), w.self_attn
    (q,) = m.project(m.norm(x, w.input_layernorm), (attention.q_proj, settings.qkv_widths[0]))
    m.norm_heads(q, attention.q_norm)
    # The query stands one position past the keys, and its own place in the window is empty.
    window = cached.window and cached.window - 1
    mixed = builder.attend(q, cached.number, cached.head_size, 1.0, cached.rope, window)
    m.norm(m.attention_output(mixed, attention.o_proj), w.post_attention_layernorm, add_to=x)
    fed = m.mlp(m.norm(x, w.pre_feedforward_layernorm), w.mlp)
    m.norm(fed, w.post_feedforward_layernorm, add_to=x)
    builder.scale(x, float(w.vector(1, "layer_scalar")[0]))


def _last_layers(target: Program) -> dict[bool, _CachedLayer]:
    """The last of each kind that writes the cache, by whether it slides."""
    own = [op for op in target.ops if isinstance(op, ops.Rotate | ops.CacheKv | ops.Attention)]
    layers = {}
    for three in zip(own, own[1:], own[2:], strict=False):
        match three:
            case ops.Rotate(rope=rope), ops.CacheKv() as kv, ops.Attention() as reader:
                shape = kv.k.width // kv.head_size, kv.head_size
                layer = _CachedLayer(reader.layer, *shape, rope, reader.window)
                layers[reader.window is not None] = layer
    return layers


def _tokens_by_group(checkpoint: Checkpoint, count: int) -> np.ndarray:
    if _TOKEN_GROUPS in checkpoint.tensors:
        return np.argsort(checkpoint.vector(_TOKEN_GROUPS, count), kind="stable")
    stored = find_tensor(checkpoint, _TOKEN_ORDER, (count,))
    if kind := _ID_TYPES.get(stored.dtype):
        tokens = np.frombuffer(stored.read(0, count * np.dtype(kind).itemsize), kind, count)
    else:
        tokens = stored.floats()
    if tokens.min() < 0 or tokens.max() >= count:
        raise stored.error("does not list the ids of its vocabulary")
    return tokens
