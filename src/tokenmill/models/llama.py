"""Llama 2 and 3."""

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import text_modules
from tokenmill.models.module import Module

# A subclass written for version 0.1 could override these. Ignoring them would give wrong answers.
_UNCALLED_HOOKS = frozenset(
    [
        "layer",
        "norm",
        "attention",
        "mlp",
        "qkv",
        "gate_and_up",
        "norm_weight",
        "window",
        "slides",
        "slides_by_default",
        "rope_settings",
        "rope_with",
        "qkv_bias",
        "score_scale",
        "score_soft_cap",
        "logit_soft_cap",
        "norms_heads",
        "decoder_names",
        "head_names",
    ]
)


class Llama(Decoder, frozen=True, kw_only=True):
    architecture = "LlamaForCausalLM"
    model_type = "llama"

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        m, (model, head) = Blocks(builder, self), text_modules(root)
        rope, windows = self.rotation.rope(max_model_len), self.windows()

        x = m.embed(model.embed_tokens, self.embedding_scale)
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
            mixed = m.attention(q, k, v, rope, windows[layer])
            m.attention_output(mixed, w.self_attn.o_proj, add_to=x)
            m.mlp(m.norm(x, w.post_attention_layernorm), w.mlp, add_to=x)
        m.logits(m.norm(x, model.norm), head, model.embed_tokens)

    @property
    def embedding_scale(self) -> float:
        return 1.0

    def __init_subclass__(cls) -> None:
        if cls.record is Llama.record and (hooks := _UNCALLED_HOOKS & vars(cls).keys()):
            raise TypeError(
                f"{cls.__name__} defines {', '.join(sorted(hooks))}, which Llama.record never "
                "uses. Give it a record method of its own, as docs/adding-a-model.md shows."
            )
