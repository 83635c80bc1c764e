"""Mixtral: Mistral with experts in place of its MLP."""

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import Config, Count, Epsilon, Length, Width, activation_named
from tokenmill.models.experts import Mixture
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.gguf.settings import Settings, take_experts
from tokenmill.models.llama import llama_settings
from tokenmill.models.module import Module
from tokenmill.models.rope import Theta


def _gguf_settings(settings: Settings) -> Config:
    return take_experts(settings) | llama_settings(settings) | {"model_type": "mixtral"}


_NAMES = names.NO_MLP | names.experts("mlp", "mlp.gate")


_GGUF = Architecture(
    "llama", "mixtral", _gguf_settings, _NAMES, interleaves_heads=True, sign="expert_count"
)


class Mixtral(Decoder, frozen=True, kw_only=True):
    architecture = "MixtralForCausalLM"
    model_type = "mixtral"
    gguf = (_GGUF,)

    intermediate_size: Width = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Theta = 1e6
    sliding_window: Length | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, model = Blocks(builder, self), root.first_of(("model", ""))
        rope = self.rotation.rope(max_model_len)

        x = m.embed(model.embed_tokens)
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
            mixed = m.attention(q, k, v, rope, self.sliding_window)
            m.attention_output(mixed, w.self_attn.o_proj, add_to=x)
            normed = m.norm(x, w.post_attention_layernorm)
            experts = w.first_of(("block_sparse_moe", "mlp"))
            self.mixture_in(layer).record(builder, normed, experts, add_to=x)
        m.logits(m.norm(x, model.norm), root.lm_head, model.embed_tokens)

    def mixture_in(self, layer: int) -> Mixture:
        count, top_k = self.num_local_experts, self.num_experts_per_tok
        return Mixture(count, top_k, self.intermediate_size, activation_named(self.hidden_act))
