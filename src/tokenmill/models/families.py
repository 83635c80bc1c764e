"""The supported families, and the choice among them."""

import re
from collections import defaultdict

import msgspec

from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.quantization import check_quantization
from tokenmill.models.definition import Config, Definition, unsupported
from tokenmill.models.gemma import Gemma2, Gemma3, Gemma3WithVision
from tokenmill.models.gemma4 import Gemma4, Gemma4Unified, Gemma4UnifiedWithVision, Gemma4WithVision
from tokenmill.models.gpt2 import GPT2
from tokenmill.models.gpt_oss import GptOss
from tokenmill.models.granite import Granite, Granite4, GraniteMoe
from tokenmill.models.lfm2 import Lfm2, Lfm2Moe
from tokenmill.models.llama import Llama
from tokenmill.models.ministral3 import Ministral3, Mistral3
from tokenmill.models.mistral import Ministral, Mistral
from tokenmill.models.mixtral import Mixtral
from tokenmill.models.olmo import Olmo3
from tokenmill.models.phi3 import Phi3
from tokenmill.models.pooling.bert import Bert, Roberta, XlmRoberta
from tokenmill.models.pooling.modernbert import ModernBert
from tokenmill.models.pooling.nomic_bert import NomicBert
from tokenmill.models.qwen import Qwen2, Qwen3, Qwen3Moe
from tokenmill.models.qwen3_5 import (
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Qwen35MoeWithVision,
    Qwen35WithVision,
)
from tokenmill.models.smollm3 import SmolLM3

FAMILIES: tuple[type[Definition], ...] = (
    Llama,
    Mistral,
    Ministral,
    Ministral3,
    Mistral3,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen35,
    Qwen35WithVision,
    Qwen35Moe,
    Qwen35MoeWithVision,
    Gemma2,
    Gemma3,
    Gemma3WithVision,
    Gemma4,
    Gemma4WithVision,
    Gemma4Unified,
    Gemma4UnifiedWithVision,
    Phi3,
    SmolLM3,
    Olmo3,
    Granite,
    Granite4,
    GraniteMoe,
    GptOss,
    Lfm2,
    Lfm2Moe,
    GPT2,
)
ENCODERS: tuple[type[Definition], ...] = (Bert, Roberta, XlmRoberta, NomicBert, ModernBert)
# A class of a known model_type with such an ending has all that pooling needs.
_POOLING_ENDINGS = ("Model", "ForSequenceClassification", "ForMaskedLM", "ForPreTraining")


class _Kind(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def define(config: Config, overrides: Config, family: type[Definition] | None = None) -> Definition:
    """Raises ValueError, with the cause, for a config that tokenmill cannot run."""
    family = family or _family_of(msgspec.convert(config | overrides, _Kind))
    check_quantization(config | overrides)
    return msgspec.convert(family.respell(config) | family.respell(overrides), family)


def _family_of(kind: _Kind) -> type[Definition]:
    names = kind.architectures or ()
    for family in FAMILIES + ENCODERS:
        if family.architecture in names:
            return family
    for family in FAMILIES + ENCODERS:
        stem = (
            family.architecture.removesuffix("LMHeadModel")
            .removesuffix("Model")
            .partition("For")[0]
        )
        classes = {stem + middle + ending for middle in ("", "Text") for ending in _POOLING_ENDINGS}
        if family.model_type == kind.model_type and (not names or classes.intersection(names)):
            return family
    name = kind.architectures[0] if kind.architectures else kind.model_type
    if name is None:
        raise ValueError("it has neither architectures nor model_type")
    raise unsupported(f"the architecture {quoted(name)}", *_supported())


def _supported() -> list[str]:
    """The class names, with each common ending written once."""
    stems = defaultdict(list)
    for family in FAMILIES + ENCODERS:
        stem, ending = re.split("(?=For|Model)", family.architecture, maxsplit=1)
        stems[ending].append(stem)
    return [f"{{{', '.join(each)}}}{ending}" for ending, each in stems.items()]
