"""What each `general.architecture` means: its settings, its tensors, and what llama.cpp assumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.messages import quoted
from tokenmill.models.definition import Config, unsupported
from tokenmill.models.gguf import dense, encoders, experts, gemma4, recurrent
from tokenmill.models.gguf import tensor_names as names
from tokenmill.models.gguf.settings import Settings, decoder_config


@dataclass(frozen=True)
class Architecture:
    name: str
    # The families that such a file may be made from. `translate` is for the first.
    model_types: tuple[str, ...]
    translate: Callable[[Settings], Config]
    tensor_names: Mapping[str, str]
    interleaves_heads: bool = False  # See `Matrix.interleaved_heads`.
    norms_include_one: bool = False  # The file has 1 + weight.
    # Settings that describe the file's tensors, and so outrank the original's config.json.
    facts: Config = field(default_factory=dict)

    def config(self, file: GGUFFile) -> Config:
        settings = Settings(file, self.name)
        # A file has no such setting: its head is tied unless it holds another.
        config = {"model_type": self.model_types[0], "tie_word_embeddings": True}
        config |= encoders.head_config(settings) | self.translate(settings)
        settings.refuse_the_rest()
        return config


def architecture_of(file: GGUFFile) -> Architecture:
    if file.metadata.get("general.type") == "adapter":
        raise ValueError("general.type is 'adapter', and LoRA adapters load only from PEFT's files")
    name = file.metadata.get("general.architecture")
    if name == "llama" and file.metadata.get("llama.expert_count"):
        return _MIXTRAL
    for architecture in ARCHITECTURES:
        if architecture.name == name:
            return architecture
    supported = dict.fromkeys(each.name for each in ARCHITECTURES)
    raise unsupported(f"the architecture {quoted(name)}", *supported)


_ADDS_ONE: Config = {"norms_include_one": True}
_PERMUTED: Config = {"interleaves_heads": True}
_QWEN35: Config = _ADDS_ONE | {"facts": {"tiles_value_heads": True}}
_LLAMAS = ("llama", "mistral", "ministral", "mistral3")
_GEMMA4S = ("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified")

_MIXTRAL = Architecture("llama", ("mixtral",), experts.mixtral, names.MIXTRAL, **_PERMUTED)
ARCHITECTURES = (
    Architecture("llama", _LLAMAS, dense.llama, names.LLAMA, **_PERMUTED),
    _MIXTRAL,
    Architecture("mistral3", ("ministral3", "mistral3"), dense.mistral3, names.LLAMA, **_PERMUTED),
    Architecture("olmo2", ("olmo3",), dense.olmo, names.OLMO),
    Architecture("qwen2", ("qwen2",), decoder_config, names.LLAMA),
    Architecture("qwen3", ("qwen3",), decoder_config, names.QWEN3_OR_RERANKER),
    Architecture("qwen3moe", ("qwen3_moe",), experts.qwen3, names.QWEN3_MOE),
    Architecture("qwen3next", ("qwen3_next",), recurrent.qwen35_moe, names.QWEN35_MOE, **_ADDS_ONE),
    Architecture("qwen35", ("qwen3_5_text", "qwen3_5"), recurrent.qwen35, names.QWEN35, **_QWEN35),
    Architecture(
        "qwen35moe",
        ("qwen3_5_moe_text", "qwen3_5_moe"),
        recurrent.qwen35_moe,
        names.QWEN35_MOE,
        **_QWEN35,
    ),
    Architecture("gemma2", ("gemma2",), dense.gemma2, names.GEMMA, **_ADDS_ONE),
    Architecture("gemma3", ("gemma3_text", "gemma3"), dense.gemma3, names.GEMMA3, **_ADDS_ONE),
    Architecture("gemma4", _GEMMA4S, gemma4.translate, names.GEMMA4),
    Architecture("phi3", ("phi3",), dense.phi3, names.PHI3),
    Architecture("smollm3", ("smollm3",), decoder_config, names.LLAMA, **_PERMUTED),
    Architecture(
        "granite", ("granite", "granitemoehybrid"), dense.granite, names.LLAMA, **_PERMUTED
    ),
    Architecture("granitemoe", ("granitemoe",), experts.granite, names.GRANITE_MOE, **_PERMUTED),
    Architecture("gpt-oss", ("gpt_oss",), experts.gpt_oss, names.GPT_OSS),
    Architecture("lfm2", ("lfm2",), recurrent.lfm2, names.LFM2),
    Architecture("lfm2moe", ("lfm2_moe",), recurrent.lfm2_moe, names.LFM2_MOE),
    Architecture("gpt2", ("gpt2",), dense.gpt2, names.GPT2),
    Architecture("bert", ("bert",), encoders.bert, names.BERT),
    Architecture("nomic-bert", ("nomic_bert",), encoders.nomic_bert, names.NOMIC_BERT),
    Architecture("modern-bert", ("modernbert",), encoders.modern_bert, names.MODERN_BERT),
    Architecture(
        "gemma-embedding",
        ("gemma3_text",),
        encoders.gemma_embedding,
        names.GEMMA_EMBEDDING,
        **_ADDS_ONE,
    ),
)
