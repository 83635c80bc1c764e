"""Granite 3 and 4: Llama with multipliers on embeddings, scores, branches and logits."""

import math

from tokenmill.checkpoint.messages import quoted
from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import FULL, Decoder
from tokenmill.models.definition import (
    Config,
    Count,
    Positive,
    Width,
    activation_named,
    unsupported,
)
from tokenmill.models.experts import Mixture
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, decoder_config, take_experts
from tokenmill.models.module import Module


def _gguf_settings(settings: Settings) -> Config:
    config = decoder_config(settings)
    if not settings.take("rope.scaling.finetuned", bool, True):  # Granite's switch for RoPE.
        config |= {
            "model_type": "granitemoehybrid",
            "layer_types": [FULL] * config["num_hidden_layers"],
            "num_local_experts": 0,
            "shared_intermediate_size": config["intermediate_size"],
        }
    usual = 1 / math.sqrt(config["head_dim"])
    return config | {
        "embedding_multiplier": settings.take_unless_off("embedding_scale", Positive) or 1.0,
        "attention_multiplier": settings.take_unless_off("attention.scale", Positive) or usual,
        "residual_multiplier": settings.take_unless_off("residual_scale", Positive) or 1.0,
        "logits_scaling": settings.take("logit_scale", Positive),
    }


def _moe_settings(settings: Settings) -> Config:
    return take_experts(settings) | _gguf_settings(settings)


_MOE_NAMES = names.NO_MLP | names.experts("block_sparse_moe", "block_sparse_moe.router")


class Granite(Decoder, frozen=True, kw_only=True):
    architecture = "GraniteForCausalLM"
    model_type = "granite"
    gguf = (
        Architecture("granite", model_type, _gguf_settings, names.LLAMA, interleaves_heads=True),
    )

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, model = Blocks(builder, self), root.first_of(("model", ""))
        rope = self.rotation.rope(max_model_len) if self.uses_rope else None
        residual = self.residual_multiplier

        x = m.embed(model.embed_tokens, self.embedding_multiplier)
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
            mixed = m.attention(q, k, v, rope, scale=self.attention_multiplier)
            m.attention_output(mixed, w.self_attn.o_proj, add_to=x, scale=residual)
            normed = m.norm(x, w.post_attention_layernorm)
            if mixture := self.mixture_in(layer):
                moe = w.block_sparse_moe
                router = moe.router.first_of(("layer", ""))
                mixture.record(builder, normed, moe, add_to=x, scale=residual, router=router)
            elif (fused := w.shared_mlp).exists():  # Granite 4 has this, except in GGUF files.
                m.fused_mlp(normed, fused.input_linear, fused.output_linear, x, scale=residual)
            else:
                m.mlp(normed, w.mlp, add_to=x, scale=residual)
        normed = m.norm(x, model.norm)
        m.logits(normed, root.lm_head, model.embed_tokens, scale=1 / self.logits_scaling)

    @property
    def uses_rope(self) -> bool:
        return True


class GraniteMoe(Granite, frozen=True, kw_only=True):
    architecture = "GraniteMoeForCausalLM"
    model_type = "granitemoe"
    gguf = (
        Architecture("granitemoe", model_type, _moe_settings, _MOE_NAMES, interleaves_heads=True),
    )

    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def mixture_in(self, layer: int) -> Mixture:
        activation = activation_named(self.hidden_act)
        return Mixture(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size, activation
        )


class Granite4(Granite, frozen=True, kw_only=True):
    """The dense models that are published under the class name of the Mamba hybrids."""

    architecture = "GraniteMoeHybridForCausalLM"
    model_type = "granitemoehybrid"

    intermediate_size: Width = 1024  # From shared_intermediate_size.
    num_local_experts: int | None = 8
    layer_types: tuple[str, ...] | None = None
    position_embedding_type: str | None = None

    @property
    def uses_rope(self) -> bool:
        return self.position_embedding_type == "rope"

    @classmethod
    def respell(cls, config: Config) -> Config:
        config = super().respell(config)
        config.pop("intermediate_size", None)  # It is the width of the experts.
        names = {
            "shared_intermediate_size": "intermediate_size",
            "layers_block_type": "layer_types",
        }
        return config | {names[key]: config[key] for key in names if key in config}

    def __post_init__(self) -> None:
        layer_types = self.layer_types or ("mamba",)  # Without the key, every layer is Mamba.
        for layer_type in layer_types:
            if layer_type not in ("attention", FULL):
                raise unsupported(f"the layer type {quoted(layer_type)}", "attention")
        self.check_covers_layers("layer_types", layer_types)
        if self.num_local_experts:
            raise unsupported(f"a mixture of {quoted(self.num_local_experts)} experts", "dense")
        super().__post_init__()
