"""What each `general.architecture` means: its settings, its tensors, and what llama.cpp assumes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.messages import quoted
from tokenmill.models.decoder import FULL, SLIDING
from tokenmill.models.definition import Config, Count, Epsilon, Length, Positive, Width, unsupported
from tokenmill.models.gguf.settings import DEFAULT_THETA, Settings, decoder_config
from tokenmill.models.rope import Theta


@dataclass(frozen=True)
class Architecture:
    name: str
    # The families that such a file may be made from. `translate` is for the first.
    model_types: tuple[str, ...]
    translate: Callable[[Settings], Config]
    # From the file's tensor names to those of transformers. {} stands for a layer's number.
    tensor_names: Mapping[str, str]
    interleaves_heads: bool = False  # See `Matrix.interleaved_heads`.
    norms_include_one: bool = False  # The file has 1 + weight.

    def config(self, file: GGUFFile) -> Config:
        settings = Settings(file, self.name)
        # A file has no such setting: its head is tied unless it holds another.
        config = {"model_type": self.model_types[0], "tie_word_embeddings": True}
        config |= self.translate(settings)
        settings.refuse_the_rest()
        return config


def architecture_of(file: GGUFFile) -> Architecture:
    if file.metadata.get("general.type") == "adapter":
        raise ValueError("general.type is 'adapter', and LoRA adapters are not supported")
    name = file.metadata.get("general.architecture")
    for architecture in ARCHITECTURES:
        if architecture.name == name:
            return architecture
    raise unsupported(f"the architecture {quoted(name)}", *(each.name for each in ARCHITECTURES))


def _llama(settings: Settings) -> Config:
    config = decoder_config(settings)
    if window := settings.take_unless_off("attention.sliding_window", Length):
        return config | {"model_type": "mistral", "sliding_window": window}
    return config


def _phi3(settings: Settings) -> Config:
    return decoder_config(settings) | {
        "sliding_window": settings.take_unless_off("attention.sliding_window", Length),
        "original_max_position_embeddings": None,  # The default would outrank the file's.
    }


def _granite(settings: Settings) -> Config:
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


def _gemma2(settings: Settings) -> Config:
    window = settings.take("attention.sliding_window", Length, 4096)
    return _gemma(settings, window, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": settings.take("attn_logit_softcapping", Positive, 50.0),
        "final_logit_softcapping": settings.take("final_logit_softcapping", Positive, 30.0),
    }


def _gemma3(settings: Settings) -> Config:
    window = settings.take_unless_off("attention.sliding_window", Length)
    return _gemma(settings, window, period=6, layers_of_27b=62) | {
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, DEFAULT_THETA),
        "final_logit_softcapping": settings.take_unless_off("final_logit_softcapping", Positive),
    }


def _gemma(settings: Settings, window: int | None, period: int, layers_of_27b: int) -> Config:
    config = decoder_config(settings)
    layers = config["num_hidden_layers"]
    # No file stores the scale of scores. llama.cpp knows the one exception by its depth.
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": width_per_head if layers == layers_of_27b else config["head_dim"],
        "sliding_window": window,
        "layer_types": _layer_types(settings, layers, window, period),
    }


def _layer_types(settings: Settings, layers: int, window: int | None, period: int) -> list[str]:
    sliding = settings.take("attention.sliding_window_pattern", Count | list[bool], period)
    if isinstance(sliding, int):
        sliding = [(layer + 1) % sliding != 0 for layer in range(layers)]
    return [SLIDING if slides and window else FULL for slides in sliding]


def _olmo(settings: Settings) -> Config:
    config = decoder_config(settings)
    window = settings.take_unless_off("attention.sliding_window", Length)
    return config | {
        "sliding_window": window,
        "layer_types": _layer_types(settings, config["num_hidden_layers"], window, period=4),
        "rope_local_base_freq": settings.take("rope.freq_base_swa", Theta, None),
    }


def _mistral3(settings: Settings) -> Config:
    config = decoder_config(settings)
    # A file keeps only one of YaRN's two weights. llama.cpp takes the other to be 1.
    if weight := settings.take_unless_off("rope.scaling.yarn_log_multiplier", Positive):
        config["rope_scaling"] |= {"mscale": 1.0, "mscale_all_dim": weight}
    beta = settings.take_unless_off("attention.temperature_scale", Positive)
    return config | {"llama_4_scaling_beta": beta or 0.0}


def _gpt2(settings: Settings) -> Config:
    return {
        "n_positions": settings.take("context_length", Length),
        "n_embd": settings.take("embedding_length", Width),
        "n_inner": settings.take("feed_forward_length", Width),
        "n_layer": settings.take("block_count", Count),
        "n_head": settings.take("attention.head_count", Count),
        "layer_norm_epsilon": settings.take("attention.layer_norm_epsilon", Epsilon),
    }


def _weights(**modules: str) -> dict[str, str]:
    return {f"{stored}.weight": f"{module}.weight" for stored, module in modules.items()}


def _weights_and_biases(**modules: str) -> dict[str, str]:
    biases = {f"{stored}.bias": f"{module}.bias" for stored, module in modules.items()}
    return _weights(**modules) | biases


def _in_layers(names: dict[str, str], layers: str = "model.layers") -> dict[str, str]:
    return {f"blk.{{}}.{stored}": f"{layers}.{{}}.{name}" for stored, name in names.items()}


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
_LLAMA = _EVERY_DECODER | _in_layers(
    _weights_and_biases(
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        ffn_gate="mlp.gate_proj",
        ffn_up="mlp.up_proj",
    )
)
_HEAD_NORMS = _in_layers(_weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm"))
_GEMMA = _LLAMA | _in_layers(
    _weights(
        post_attention_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        post_ffw_norm="post_feedforward_layernorm",
    )
)
_OLMO = {
    stored: name
    for stored, name in (_GEMMA | _HEAD_NORMS).items()
    if not stored.endswith((".attn_norm.weight", ".ffn_norm.weight"))
}
_PHI3 = _EVERY_DECODER | _in_layers(
    _weights(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
)
_GPT2 = (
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

ARCHITECTURES = (
    Architecture(
        "llama",
        ("llama", "mistral", "ministral", "mistral3"),
        _llama,
        _LLAMA,
        interleaves_heads=True,
    ),
    Architecture("mistral3", ("ministral3", "mistral3"), _mistral3, _LLAMA, interleaves_heads=True),
    Architecture("olmo2", ("olmo3",), _olmo, _OLMO),
    Architecture("qwen2", ("qwen2",), decoder_config, _LLAMA),
    Architecture("qwen3", ("qwen3",), decoder_config, _LLAMA | _HEAD_NORMS),
    Architecture("gemma2", ("gemma2",), _gemma2, _GEMMA, norms_include_one=True),
    Architecture(
        "gemma3", ("gemma3_text", "gemma3"), _gemma3, _GEMMA | _HEAD_NORMS, norms_include_one=True
    ),
    Architecture("phi3", ("phi3",), _phi3, _PHI3),
    Architecture("smollm3", ("smollm3",), decoder_config, _LLAMA, interleaves_heads=True),
    Architecture(
        "granite", ("granite", "granitemoehybrid"), _granite, _LLAMA, interleaves_heads=True
    ),
    Architecture("gpt2", ("gpt2",), _gpt2, _GPT2),
)
