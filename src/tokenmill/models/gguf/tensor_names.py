"""From the names in a GGUF file to those of transformers. {} stands for a layer's number."""


def weights(**modules: str) -> dict[str, str]:
    return {f"{stored}.weight": f"{module}.weight" for stored, module in modules.items()}


def weights_and_biases(**modules: str) -> dict[str, str]:
    biases = {f"{stored}.bias": f"{module}.bias" for stored, module in modules.items()}
    return weights(**modules) | biases


def in_layers(names: dict[str, str], layers: str = "model.layers") -> dict[str, str]:
    return {f"blk.{{}}.{stored}": f"{layers}.{{}}.{name}" for stored, name in names.items()}


def experts(
    module: str, router: str, *, shared: bool = False, bias: bool = False
) -> dict[str, str]:
    """`module` holds the experts, and is "" if the layer itself does."""
    prefix = module and f"{module}."
    names = {"ffn_gate_inp.weight": f"{router}.weight"}
    if shared:
        names["ffn_gate_inp_shexp.weight"] = f"{prefix}shared_expert_gate.weight"
    if bias:
        names["ffn_gate_inp.bias"] = f"{router}.bias"
    else:
        names["ffn_gate_up_exps.weight"] = f"{prefix}experts.gate_up_proj"
    for part in "gate", "up", "down":
        names[f"ffn_{part}_exps.weight"] = f"{prefix}experts.{part}_proj"
        if shared:
            names[f"ffn_{part}_shexp.weight"] = f"{prefix}shared_expert.{part}_proj.weight"
        if bias:
            names[f"ffn_{part}_exps.bias"] = f"{prefix}experts.{part}_proj_bias"
    return in_layers(names)


def without(names: dict[str, str], *modules: str) -> dict[str, str]:
    return {stored: name for stored, name in names.items() if stored.split(".")[-2] not in modules}


EVERY_DECODER = (
    weights(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
    | in_layers(weights(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"))
    | in_layers(weights_and_biases(attn_output="self_attn.o_proj", ffn_down="mlp.down_proj"))
    # No forward pass reads these three: they become settings.
    | weights(
        rope_freqs="rope_freqs",
        rope_factors_short="rope_factors_short",
        rope_factors_long="rope_factors_long",
    )
)


LLAMA = EVERY_DECODER | in_layers(
    weights_and_biases(
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        ffn_gate="mlp.gate_proj",
        ffn_up="mlp.up_proj",
    )
)


HEAD_NORMS = in_layers(weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm"))


# With a norm after each branch too.
SANDWICH = LLAMA | in_layers(
    weights(
        post_attention_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        post_ffw_norm="post_feedforward_layernorm",
    )
)


NO_MLP = without(LLAMA, "ffn_gate", "ffn_up", "ffn_down")


POST_ATTENTION_NORM = in_layers(weights(post_attention_norm="post_attention_layernorm"))


EMBEDDINGS = weights(
    token_embd="embeddings.word_embeddings", token_types="embeddings.token_type_embeddings"
)
