"""Llama 2 and 3."""

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.definition import text_modules
from tokenmill.models.hooks import Hooks, overridden_hooks
from tokenmill.models.module import Module


class Llama(Hooks, frozen=True, kw_only=True):
    architecture = "LlamaForCausalLM"
    model_type = "llama"

    def record(self, builder: Builder, root: Module, max_model_len: int) -> None:
        if overridden_hooks(type(self)):
            return super().record(builder, root, max_model_len)
        m, (model, head) = Blocks(builder, self), text_modules(root)
        rope, windows = self.rotation.rope(max_model_len), self.windows()

        x = m.embed(model.embed_tokens, self.embedding_scale)
        for layer, w in model.layers.numbered(self.num_hidden_layers):
            q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
            mixed = m.attention(q, k, v, rope, windows[layer])
            m.attention_output(mixed, w.self_attn.o_proj, add_to=x)
            m.mlp(m.norm(x, w.post_attention_layernorm), w.mlp, add_to=x)
        m.logits(m.norm(x, model.norm), head, model.embed_tokens)
