"""Llama 2 and 3."""

from tokenmill.models.blocks import Blocks
from tokenmill.models.builder import Builder
from tokenmill.models.decoder import Decoder
from tokenmill.models.definition import text_modules
from tokenmill.models.module import Module


def llama_pass(config: Decoder, builder: Builder, root: Module, max_model_len: int) -> None:
    m, (model, head) = Blocks(builder, config), text_modules(root)
    rope, windows = config.rotation.rope(max_model_len), config.windows()

    x = m.embed(model.embed_tokens)
    for layer, w in model.layers.numbered(config.num_hidden_layers):
        q, k, v = m.qkv(m.norm(x, w.input_layernorm), w.self_attn)
        mixed = m.attention(q, k, v, rope, windows[layer])
        m.attention_output(mixed, w.self_attn.o_proj, add_to=x)
        m.mlp(m.norm(x, w.post_attention_layernorm), w.mlp, add_to=x)
    m.logits(m.norm(x, model.norm), head, model.embed_tokens)


class Llama(Decoder, frozen=True, kw_only=True):
    architecture = "LlamaForCausalLM"
    model_type = "llama"

    record = llama_pass
