"""LFM2 and LFM2.5, with or without experts: most layers have a short convolution, not attention."""

from typing import Literal

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder, columns
from tokenmill.models.decoder import FULL, Decoder
from tokenmill.models.definition import Config, Count, Epsilon, Index, Length, Positive, Taps, Width
from tokenmill.models.experts import Mixture
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, decoder_config, take_narrow_experts
from tokenmill.models.module import Module
from tokenmill.models.ops import Columns
from tokenmill.models.rope import Theta

CONV = "conv"
_RENAMED = {
    "norm_eps": "rms_norm_eps",
    "tie_embedding": "tie_word_embeddings",
    "block_ff_dim": "intermediate_size",
}


def _gguf_settings(settings: Settings) -> Config:
    kv_heads = settings.take_for_each_layer("attention.head_count_kv", Index)
    return decoder_config(settings) | {
        "layer_types": [FULL if count else CONV for count in kv_heads],
        "conv_L_cache": settings.take("shortconv.l_cache", Taps),
        "block_auto_adjust_ff_dim": False,
    }


def _moe_settings(settings: Settings) -> Config:
    settings.take("expert_gating_func", Literal[2])  # The sigmoid.
    config = take_narrow_experts(settings) | _gguf_settings(settings)
    return config | {
        "num_dense_layers": settings.take("leading_dense_block_count", Index),
        "routed_scaling_factor": settings.take_unless_off("expert_weights_scale", Positive) or 1.0,
    }


_NAMES = names.weights(
    token_embd="model.embed_tokens", token_embd_norm="model.embedding_norm", output="lm_head"
) | names.in_layers(
    names.weights(
        attn_norm="operator_norm",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        attn_q_norm="self_attn.q_layernorm",
        attn_k_norm="self_attn.k_layernorm",
        attn_output="self_attn.out_proj",
        ffn_norm="ffn_norm",
        ffn_gate="feed_forward.w1",
        ffn_up="feed_forward.w3",
        ffn_down="feed_forward.w2",
    )
    | names.weights(
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")}
    )
)
_MOE_NAMES = (
    _NAMES
    | names.experts("feed_forward", "feed_forward.gate")
    | names.in_layers({"exp_probs_b.bias": "feed_forward.expert_bias"})
)


class Lfm2(Decoder, frozen=True, kw_only=True):
    architecture = "Lfm2ForCausalLM"
    model_type = "lfm2"
    gguf = (Architecture("lfm2", model_type, _gguf_settings, _NAMES),)

    vocab_size: Width = 65536
    hidden_size: Width = 2560
    intermediate_size: Width = 12288
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 128000
    rms_norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    rope_theta: Theta = 1e6
    conv_bias: bool = False
    conv_L_cache: Taps = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Width = 256
    full_attn_idxs: tuple[int, ...] | None = None
    layer_types: tuple[str, ...] | None = None

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, model = Blocks(builder, self), root.first_of(("model", ""))
        rope, convolves = self.rotation.rope(max_model_len), self.conv_layers()

        x = m.embed(model.embed_tokens)
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            normed = m.norm(x, w.operator_norm)
            if convolves[layer]:
                self._short_convolution(builder, normed, w.conv, add_to=x)
            else:
                q, k, v = m.qkv(normed, w.self_attn)
                m.norm_heads(q, w.self_attn.q_layernorm)
                m.norm_heads(k, w.self_attn.k_layernorm)
                m.attention_output(m.attention(q, k, v, rope), w.self_attn.out_proj, add_to=x)
            normed, f = m.norm(x, w.ffn_norm), w.feed_forward
            if mixture := self.mixture_in(layer):
                mixture.record(builder, normed, f, add_to=x)
            else:
                m.mlp_of(normed, f.w1, f.w3, f.w2, add_to=x)
        m.logits(m.norm(x, model.embedding_norm), root.lm_head, model.embed_tokens)

    def _short_convolution(self, builder: Builder, x: Columns, w: Module, add_to: Columns) -> None:
        width, has_bias = x.width, self.conv_bias
        projected = builder.linear(x, w.in_proj.projection(3 * width, width, bias=has_bias))
        gate_in, gate_out, values = columns(projected, width, width, width)
        builder.multiply(values, gate_in)
        bias = w.conv.vector(width, "bias") if has_bias else None
        mixed = builder.convolve(values, w.conv.taps(width, self.conv_L_cache), bias)
        builder.multiply(mixed, gate_out)
        builder.linear(mixed, w.out_proj.projection(width, width, bias=has_bias), add_to=add_to)

    def conv_layers(self) -> list[bool]:
        attending = self.full_attn_idxs
        return self.layers_of_type(
            CONV, self.layer_types, lambda layer: attending is not None and layer not in attending
        )

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of

    @classmethod
    def respell(cls, config: Config) -> Config:
        renamed = {name: config[key] for key, name in _RENAMED.items() if key in config}
        return super().respell(config) | renamed

    def __post_init__(self) -> None:
        super().__post_init__()
        self.conv_layers()
        if self.hidden_size % 16:
            raise ValueError("hidden_size is not a multiple of 16")


class Lfm2Moe(Lfm2, frozen=True, kw_only=True):
    architecture = "Lfm2MoeForCausalLM"
    model_type = "lfm2_moe"
    gguf = (Architecture("lfm2moe", model_type, _moe_settings, _MOE_NAMES),)

    hidden_size: Width = 2048
    intermediate_size: Width = 7168
    moe_intermediate_size: Width = 1792
    num_dense_layers: Index = 2
    num_local_experts: Count = 32
    num_experts_per_tok: Count = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def mixture_in(self, layer: int) -> Mixture | None:
        if layer < self.num_dense_layers:
            return None
        return Mixture(
            self.num_local_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            normalize=self.norm_topk_prob,
            sigmoid=True,
            epsilon=1e-6,
            scale=self.routed_scaling_factor,
            choice_bias=self.use_expert_bias,
        )

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size
