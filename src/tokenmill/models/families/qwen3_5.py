"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the rest."""

import dataclasses
import functools

import numpy as np

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder, columns
from tokenmill.models.decoder import FULL, Decoder
from tokenmill.models.definition import (
    Config,
    Count,
    Index,
    Length,
    Taps,
    Width,
    activation_named,
    check_head_size,
    text_modules,
    unsupported,
)
from tokenmill.models.experts import Mixture
from tokenmill.models.families.qwen import take_sections
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, decoder_config, take_narrow_experts
from tokenmill.models.head_builder import HeadBuilder
from tokenmill.models.module import Module
from tokenmill.models.ops import Activation, Columns, DraftHead, Program, Rope
from tokenmill.models.rope import Fraction, RopeSettings, Sections

LINEAR = "linear_attention"
_LENGTH_EPSILON = 1e-6


def _gguf_settings(settings: Settings) -> Config:
    config = decoder_config(settings) | take_sections(settings)
    layers = config["num_hidden_layers"] - settings.take("nextn_predict_layers", Index, 0)
    heads = settings.take("ssm.time_step_rank", Count)
    # The tensors show each layer's type.
    settings.take("full_attention_interval", Count, None)
    settings.take("attention.recurrent_layers", list[bool], None)
    is_linear = [f"blk.{layer}.ssm_conv1d.weight" in settings.tensors for layer in range(layers)]
    return config | {
        "num_hidden_layers": layers,
        "layer_types": [LINEAR if each else FULL for each in is_linear],
        "linear_conv_kernel_dim": settings.take("ssm.conv_kernel", Taps),
        "linear_key_head_dim": settings.take("ssm.state_size", Width),
        "linear_value_head_dim": settings.take("ssm.inner_size", Width) // heads,
        "linear_num_key_heads": settings.take("ssm.group_count", Count),
        "linear_num_value_heads": heads,
    }


def _moe_settings(settings: Settings) -> Config:
    config = take_narrow_experts(settings) | _gguf_settings(settings)
    shared = settings.take("expert_shared_feed_forward_length", Width)
    return config | {"shared_expert_intermediate_size": shared}


_NAMES = (
    names.without(names.LLAMA | names.HEAD_NORMS, "ffn_norm")
    | names.POST_ATTENTION_NORM
    | names.in_layers(
        names.weights(
            attn_qkv="linear_attn.in_proj_qkv",
            attn_gate="linear_attn.in_proj_z",
            ssm_in="linear_attn.in_proj_qkvz",
            ssm_beta="linear_attn.in_proj_b",
            ssm_alpha="linear_attn.in_proj_a",
            ssm_ba="linear_attn.in_proj_ba",
            ssm_conv1d="linear_attn.conv1d",
            ssm_norm="linear_attn.norm",
            ssm_out="linear_attn.out_proj",
        )
        | {"ssm_a": "linear_attn.A", "ssm_dt.bias": "linear_attn.dt_bias"}
    )
)
_MOE_NAMES = _NAMES | names.experts("mlp", "mlp.gate", shared=True)
_gguf = functools.partial(Architecture, norms_include_one=True, gates_queries=True)
_TILED: Config = {"tiles_value_heads": True}


class Qwen35(Decoder, frozen=True, kw_only=True):
    architecture = "Qwen3_5ForCausalLM"
    model_type = "qwen3_5_text"
    aliases = (("Qwen3_5ForConditionalGeneration", "qwen3_5"),)
    gguf = (_gguf("qwen35", model_type, _gguf_settings, _NAMES, facts=_TILED),)
    supports_partial_rope = True

    vocab_size: Width = 248320
    intermediate_size: Width = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Width | None = 256
    max_position_embeddings: Length = 32768
    partial_rotary_factor: Fraction | None = 0.25
    layer_types: tuple[str, ...] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: Width = 128
    linear_value_head_dim: Width = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    tiles_value_heads: bool = False  # GGUF files do. See `ops.DeltaRule`.
    mrope_section: Sections = (11, 11, 10)

    @property
    def rotation(self) -> RopeSettings:
        return dataclasses.replace(super().rotation, sections=self.mrope_section)

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, (model, head) = Blocks(builder, self, norms_add_one=True), text_modules(root)
        rope, is_linear = self.rotation.rope(max_model_len), self.linear_layers()

        x = m.embed(model.embed_tokens)
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            normed = m.norm(x, w.input_layernorm)
            if is_linear[layer]:
                self._delta_net(builder, normed, w.linear_attn, add_to=x)
            else:
                mixed = self._gated_attention(builder, m, normed, w.self_attn, rope)
                m.attention_output(mixed, w.self_attn.o_proj, add_to=x)
            self._feed_forward(builder, m, x, w, layer)
        m.logits(m.norm(x, model.norm), head, model.embed_tokens)

    def record_draft_head(
        self, model: Program, root: Module, max_model_len: int
    ) -> DraftHead | None:
        """The MTP layer. A checkpoint with several has its first make every guess."""
        if not root.mtp.fc.exists():
            return None
        w, rope = root.mtp.layers.child("0"), self.rotation.rope(max_model_len)

        cover = HeadBuilder(model)
        m = Blocks(cover, self, norms_add_one=True)
        hidden = m.norm(cover.read_hidden(), text_modules(root)[0].norm)
        x = self._join(cover, cover.previous(hidden), root.mtp)
        kv_width, attention = self.qkv_widths[1], w.self_attn
        parts = (attention.k_proj, kv_width), (attention.v_proj, kv_width)
        k, v = m.project(m.norm(x, w.input_layernorm), *parts)
        m.norm_heads(k, attention.k_norm)
        cover.cache(k, v, self.head_size, rope)

        draft = HeadBuilder(model)
        m = Blocks(draft, self, norms_add_one=True)
        x = self._join(draft, draft.read_hidden(), root.mtp)
        mixed = self._gated_attention(draft, m, m.norm(x, w.input_layernorm), attention, rope)
        m.attention_output(mixed, attention.o_proj, add_to=x)
        self._feed_forward(draft, m, x, w, layer=0)
        x = m.norm(x, root.mtp.norm)
        draft.keep_hidden(x)
        draft.draft_logits(x, draft.target_logits.head)
        return DraftHead(draft.finish(), cover.finish())

    def _join(self, builder: HeadBuilder, hidden: Columns, w: Module) -> Columns:
        """The token's embedding and the state before it, normed and projected together."""
        width, embedded = hidden.width, builder.embed_like_target()
        both, halves = builder.joined(width, width)
        norms = w.pre_fc_norm_embedding, w.pre_fc_norm_hidden
        for x, half, norm in zip((embedded, hidden), halves, norms, strict=True):
            builder.norm_into(x, half, norm.vector(width) + np.float32(1), self.rms_norm_eps)
        return builder.linear(both, w.fc.projection(width, both.width))

    def _feed_forward(self, builder: Builder, m: Blocks, x: Columns, w: Module, layer: int) -> None:
        normed = m.norm(x, w.post_attention_layernorm)
        if mixture := self.mixture_in(layer):
            mixture.record(builder, normed, w.mlp, add_to=x)
        else:
            m.mlp(normed, w.mlp, add_to=x)

    def _gated_attention(
        self, builder: Builder, m: Blocks, x: Columns, w: Module, rope: Rope
    ) -> Columns:
        (q_width, kv_width, _), bias = self.qkv_widths, self.attention_bias
        both = w.q_proj.projection(2 * q_width, x.width, bias=bias)
        parts = both.ungroup(self.head_size, self.head_size)
        parts += [each.projection(kv_width, x.width, bias=bias) for each in (w.k_proj, w.v_proj)]
        q, gate, k, v = columns(builder.linear(x, *parts), q_width, q_width, kv_width, kv_width)
        m.norm_heads(q, w.q_norm)
        m.norm_heads(k, w.k_norm)
        mixed = m.attention(q, k, v, rope)
        builder.multiply(mixed, gate, Activation.SIGMOID)
        return mixed

    def _delta_net(self, builder: Builder, x: Columns, w: Module, add_to: Columns) -> None:
        key_size, value_size = self.linear_key_head_dim, self.linear_value_head_dim
        heads, key_heads = self.linear_num_value_heads, self.linear_num_key_heads
        keys, values, sharing = key_heads * key_size, heads * value_size, heads // key_heads

        # Qwen3-Next fuses these projections, and orders their outputs by key head.
        if (fused := w.in_proj_qkvz).exists():
            sizes = (key_size, key_size, sharing * value_size, sharing * value_size)
            parts = fused.projection(2 * keys + 2 * values, x.width).ungroup(*sizes)
        else:
            parts = [w.in_proj_qkv.projection(2 * keys + values, x.width)]
            parts += [w.in_proj_z.projection(values, x.width)]
        if (fused := w.in_proj_ba).exists():
            gate_run, gate_parts = sharing, [fused.projection(2 * heads, x.width)]
        else:
            gate_run = heads
            gate_parts = [each.projection(heads, x.width) for each in (w.in_proj_b, w.in_proj_a)]
        qkv, z = columns(builder.linear(x, *parts), 2 * keys + values, values)
        gates = builder.linear(x, *gate_parts, exact=True)

        qkv = builder.convolve(
            qkv, w.conv1d.taps(qkv.width, self.linear_conv_kernel_dim), silu=True
        )
        # An RMS norm with these weights gives keys length 1, and queries 1 / sqrt(size).
        for part, power in zip(columns(qkv, keys, keys, values), (-1, -0.5), strict=False):
            weight = np.full(key_size, key_size**power, np.float32)
            builder.norm_heads(part, weight, _LENGTH_EPSILON / key_size)
        if w.has("A"):  # GGUF files have -exp(A_log).
            rates = -w.vector(heads, "A")
        else:
            rates = np.exp(w.vector(heads, "A_log"), dtype=np.float64).astype(np.float32)
        step_bias, tiled = w.vector(heads, "dt_bias"), self.tiles_value_heads
        mixed = builder.delta_rule(
            qkv, gates, rates, step_bias, key_size, value_size, gate_run, tiled
        )
        builder.norm_heads(mixed, w.norm.vector(value_size), self.rms_norm_eps)
        builder.multiply(mixed, z, Activation.SILU)
        builder.linear(mixed, w.out_proj.projection(x.width, values), add_to=add_to)

    def linear_layers(self) -> list[bool]:
        return self.layers_of_type(
            LINEAR, self.layer_types, lambda layer: (layer + 1) % self.full_attention_interval != 0
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.linear_layers()
        check_head_size(self.linear_key_head_dim)
        check_head_size(self.linear_value_head_dim)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if activation_named(self.hidden_act) is not Activation.SILU:
            raise unsupported(f"the activation {self.hidden_act}", "silu")


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    architecture = "Qwen3_5MoeForCausalLM"
    model_type = "qwen3_5_moe_text"
    aliases = (("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),)
    gguf = (_gguf("qwen35moe", model_type, _moe_settings, _MOE_NAMES, facts=_TILED),)

    hidden_size: Width = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512

    def mixture_in(self, layer: int) -> Mixture | None:
        return _mixture(self, normalize=True)


class Qwen3Next(Qwen35, frozen=True, kw_only=True):
    architecture = "Qwen3NextForCausalLM"
    model_type = "qwen3_next"
    gguf = (_gguf("qwen3next", model_type, _moe_settings, _MOE_NAMES),)

    vocab_size: Width = 151936
    hidden_size: Width = 2048
    intermediate_size: Width = 5632
    num_hidden_layers: Count = 48
    num_key_value_heads: Count | None = 2
    num_local_experts: Count = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = ()

    def mixture_in(self, layer: int) -> Mixture | None:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return None
        return _mixture(self, self.norm_topk_prob)


def _mixture(config: Qwen35Moe | Qwen3Next, normalize: bool) -> Mixture:
    return Mixture(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        normalize=normalize,
        shared_width=config.shared_expert_intermediate_size,
    )
