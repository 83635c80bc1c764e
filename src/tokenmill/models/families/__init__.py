"""The families, a file each, and the choice among them."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.quantization import check_quantization
from tokenmill.models.definition import Config, Definition, text_settings, unsupported
from tokenmill.models.gguf.architecture import Architecture
from tokenmill.models.llama import Llama

# A class of a known model_type with such an ending has all that pooling needs.
_POOLING_ENDINGS = (
    "Model",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForMaskedLM",
    "ForPreTraining",
)

# Their model_types, and their architectures in the GGUF files of llama.cpp and ik_llama.cpp.
ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant", "gemma4-assistant", "gemma4_mtp")


def _find_families() -> Iterator[type[Definition]]:
    yield Llama
    for file in pkgutil.iter_modules(__path__, f"{__name__}."):
        for value in vars(importlib.import_module(file.name)).values():
            if isinstance(value, type) and "model_type" in vars(value):
                yield value


FAMILIES: tuple[type[Definition], ...] = tuple(dict.fromkeys(_find_families()))


class PublishedName(NamedTuple):
    architecture: str
    model_type: str
    family: type[Definition]


class _Kind(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def published_names() -> list[PublishedName]:
    """A subclass does not inherit its base's aliases."""
    return [
        PublishedName(architecture, model_type, family)
        for family in FAMILIES
        for architecture, model_type in [
            (family.architecture, family.model_type),
            *vars(family).get("aliases", ()),
        ]
    ]


def define(config: Config, overrides: Config) -> Definition:
    """Raises ValueError, with the cause, for a config that tokenmill cannot run."""
    _, model_type, family = _name_of(msgspec.convert(config | overrides, _Kind))
    check_quantization(config | overrides)
    if model_type != family.model_type:
        config, overrides = text_settings(config), text_settings(overrides)
    return msgspec.convert(family.respell(config) | family.respell(overrides), family)


def gguf_architectures() -> list[Architecture]:
    return list(dict.fromkeys(each for family in FAMILIES for each in family.gguf))


def architecture_of(file: GGUFFile) -> Architecture:
    if file.metadata.get("general.type") == "adapter":
        raise ValueError("general.type is 'adapter', and LoRA adapters load only from PEFT's files")
    name, known = file.metadata.get("general.architecture"), gguf_architectures()
    _refuse_assistant(name)
    for each in sorted(known, key=lambda each: not (each.sign or each.lacks)):
        if each.fits(file):
            return each
    raise unsupported(
        f"the architecture {quoted(name)}", *dict.fromkeys(each.name for each in known)
    )


def _refuse_assistant(kind: object) -> None:
    if kind in ASSISTANTS:
        raise ValueError(
            "it is an assistant, which only drafts tokens for a Gemma 4 model. Run that model, "
            "and name this one as the model of speculative_config"
        )


def _name_of(kind: _Kind) -> PublishedName:
    _refuse_assistant(kind.model_type)
    given, known = kind.architectures or (), published_names()
    for each in known:
        if each.architecture in given:
            return each
    for each in known:
        stem = re.sub("(For.*|(LMHead)?Model)$", "", each.architecture)
        classes = {stem + middle + ending for middle in ("", "Text") for ending in _POOLING_ENDINGS}
        if each.model_type == kind.model_type and (not given or classes.intersection(given)):
            return each
    if (name := given[0] if given else kind.model_type) is None:
        raise ValueError("it has neither architectures nor model_type")
    raise ValueError(
        f"the architecture {quoted(name)} is not supported. "
        "Choose a model of a family that docs/reference/models.md lists"
    )
