"""From the names in a GGUF file to those of transformers. {} stands for a layer's number."""


def _weights(**modules: str) -> dict[str, str]:
    return {f"{stored}.weight": f"{module}.weight" for stored, module in modules.items()}


def _weights_and_biases(**modules: str) -> dict[str, str]:
    biases = {f"{stored}.bias": f"{module}.bias" for stored, module in modules.items()}
    return _weights(**modules) | biases


def _in_layers(names: dict[str, str], layers: str = "model.layers") -> dict[str, str]:
    return {f"blk.{{}}.{stored}": f"{layers}.{{}}.{name}" for stored, name in names.items()}


def _experts(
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
    return _in_layers(names)


def _without(names: dict[str, str], *modules: str) -> dict[str, str]:
    return {stored: name for stored, name in names.items() if stored.split(".")[-2] not in modules}


_EVERY_DECODER = (
    _weights(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
    | _in_layers(_weights(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"))
    | _in_layers(_weights_and_biases(attn_output="self_attn.o_proj", ffn_down="mlp.down_proj"))
    # No forward pass reads these three: they become settings.
    | _weights(
        rope_freqs="rope_freqs",
        rope_factors_short="rope_factors_short",
        rope_factors_long="rope_factors_long",
    )
)
LLAMA = _EVERY_DECODER | _in_layers(
    _weights_and_biases(
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        ffn_gate="mlp.gate_proj",
        ffn_up="mlp.up_proj",
    )
)
_HEAD_NORMS = _in_layers(_weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm"))
GEMMA = LLAMA | _in_layers(
    _weights(
        post_attention_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        post_ffw_norm="post_feedforward_layernorm",
    )
)
QWEN3 = LLAMA | _HEAD_NORMS
GEMMA3 = GEMMA | _HEAD_NORMS
OLMO = _without(GEMMA3, "attn_norm", "ffn_norm")
PHI3 = _EVERY_DECODER | _in_layers(
    _weights(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
)
GPT2 = (
    _weights(token_embd="wte", position_embd="wpe", output="lm_head")
    | _weights_and_biases(output_norm="ln_f")
    | _in_layers(
        _weights_and_biases(
            attn_norm="ln_1",
            attn_qkv="attn.c_attn",
            attn_output="attn.c_proj",
            ffn_norm="ln_2",
            ffn_up="mlp.c_fc",
            ffn_down="mlp.c_proj",
        ),
        layers="h",
    )
)

_NO_MLP = _without(LLAMA, "ffn_gate", "ffn_up", "ffn_down")
_POST_ATTENTION_NORM = _in_layers(_weights(post_attention_norm="post_attention_layernorm"))
MIXTRAL = _NO_MLP | _experts("mlp", "mlp.gate")
QWEN3_MOE = QWEN3 | _experts("mlp", "mlp.gate")
GRANITE_MOE = _NO_MLP | _experts("block_sparse_moe", "block_sparse_moe.router")
GPT_OSS = (
    _without(_NO_MLP, "ffn_norm")
    | _POST_ATTENTION_NORM
    | _experts("mlp", "mlp.router", bias=True)
    | _in_layers({"attn_sinks.weight": "self_attn.sinks"})
)
LFM2 = _weights(
    token_embd="model.embed_tokens", token_embd_norm="model.embedding_norm", output="lm_head"
) | _in_layers(
    _weights(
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
    | _weights(**{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")})
)
LFM2_MOE = (
    LFM2
    | _experts("feed_forward", "feed_forward.gate")
    | _in_layers({"exp_probs_b.bias": "feed_forward.expert_bias"})
)
QWEN35 = (
    _without(QWEN3, "ffn_norm")
    | _POST_ATTENTION_NORM
    | _in_layers(
        _weights(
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
QWEN35_MOE = QWEN35 | _experts("mlp", "mlp.gate", shared=True)
GEMMA4 = (
    GEMMA3
    | _experts("", "router.proj")
    | _weights(
        per_layer_token_embd="model.embed_tokens_per_layer",
        per_layer_model_proj="model.per_layer_model_projection",
        per_layer_proj_norm="model.per_layer_projection_norm",
    )
    | _in_layers(
        _weights(
            inp_gate="per_layer_input_gate",
            proj="per_layer_projection",
            post_norm="post_per_layer_input_norm",
            pre_ffw_norm_2="pre_feedforward_layernorm_2",
            post_ffw_norm_1="post_feedforward_layernorm_1",
            post_ffw_norm_2="post_feedforward_layernorm_2",
        )
        | {
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
        }
    )
)
GEMMA_EMBEDDING = GEMMA3 | _weights(dense_2="dense_2", dense_3="dense_3")
QWEN3_OR_RERANKER = QWEN3 | {"cls.output.weight": "score.weight"}
_EMBEDDINGS = _weights(
    token_embd="embeddings.word_embeddings", token_types="embeddings.token_type_embeddings"
)
BERT = (
    _EMBEDDINGS
    | _weights(position_embd="embeddings.position_embeddings")
    | _weights_and_biases(token_embd_norm="embeddings.LayerNorm", cls="pooler.dense")
    | _weights_and_biases(**{"cls.output": "classifier"})
    | _in_layers(
        _weights_and_biases(
            attn_q="attention.self.query",
            attn_k="attention.self.key",
            attn_v="attention.self.value",
            attn_output="attention.output.dense",
            attn_output_norm="attention.output.LayerNorm",
            ffn_up="intermediate.dense",
            ffn_down="output.dense",
            layer_output_norm="output.LayerNorm",
        ),
        layers="encoder.layer",
    )
)
NOMIC_BERT = (
    _EMBEDDINGS
    | _weights_and_biases(token_embd_norm="emb_ln")
    | _in_layers(
        _weights(attn_qkv="attn.Wqkv", attn_output="attn.out_proj")
        | _weights(ffn_up="mlp.fc11", ffn_gate="mlp.fc12", ffn_down="mlp.fc2")
        | _weights_and_biases(attn_output_norm="norm1", layer_output_norm="norm2"),
        layers="encoder.layers",
    )
)
MODERN_BERT = (
    _weights(token_embd="model.embeddings.tok_embeddings", token_embd_norm="model.embeddings.norm")
    | _weights(output_norm="model.final_norm", cls="head.dense", **{"cls.norm": "head.norm"})
    | _weights_and_biases(**{"cls.output": "classifier"})
    | _in_layers(
        _weights(attn_norm="attn_norm", attn_qkv="attn.Wqkv", attn_output="attn.Wo")
        | _weights(ffn_norm="mlp_norm", ffn_up="mlp.Wi", ffn_down="mlp.Wo")
    )
)
