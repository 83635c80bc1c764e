"""The model's own settings, and the modules that follow its last layer."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from tokenmill.checkpoint.jsonfile import read_json
from tokenmill.checkpoint.layout import MODULES
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.sentence_transformers.files import File
from tokenmill.checkpoint.sentence_transformers.transformer import TextSettings, read_transformer
from tokenmill.checkpoint.source import ModelSource

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**22)]
_TokenId = Annotated[int, msgspec.Meta(ge=0)]
_Pooled = Literal["sentence_embedding"]

_KNOWN_RELEASE = (6, 3)  # The latest whose keys are all listed here.
_MAX_MODULES = 16
# The older files have a switch for each mode.
_MODE_OF_SWITCH = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SIMILARITIES = {"cosine", "dot", "euclidean", "manhattan"}


class _Module(msgspec.Struct):
    path: str
    type: str


class _Model(msgspec.Struct):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: _Size | None = None
    similarity_fn_name: str | None = None


class _Pooling(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Normalize(msgspec.Struct):
    module_input_name: _Pooled = "sentence_embedding"
    module_output_name: _Pooled | None = None


class Dense(msgspec.Struct, frozen=True):
    in_features: _Size
    out_features: _Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False
    module_input_name: _Pooled = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class LayerNorm(msgspec.Struct, frozen=True):
    dimension: _Size


class LogitScore(msgspec.Struct, frozen=True):
    """The score is the first token's logit, less the second's."""

    true_token_id: _TokenId
    false_token_id: _TokenId | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


@dataclass
class Modules:
    """A model with none of the files has these defaults."""

    text: TextSettings = field(default_factory=TextSettings)
    is_cross_encoder: bool = False
    pooling_modes: list[str] = field(default_factory=list)
    layers: dict[str, Dense | LayerNorm] = field(default_factory=dict)  # By folder, in order.
    num_scores: int = 0  # If the last of the layers gives scores, and not a vector.
    normalizes: bool = True
    logit_score: LogitScore | None = None
    activation: str | None = None  # The class of torch that a cross-encoder's scores go through.
    truncate_dim: int | None = None
    similarity: str = "cosine"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True


def read_modules(source: ModelSource) -> Modules:
    file = File(source, "config_sentence_transformers.json")
    settings = file.read(optional=True)
    # The library skips unknown keys in some files. Only a later release could use one.
    is_newer = _release(settings) > _KNOWN_RELEASE
    harmless = ("__version__", "requirements", "keep_in_fp32_modules")
    model = file.parse(settings, _Model, harmless, strict=is_newer)
    task, text = read_transformer(source)
    modules = Modules(
        text=text,
        is_cross_encoder=model.model_type == "CrossEncoder",
        activation=model.activation_fn,
        truncate_dim=model.truncate_dim,
        similarity=model.similarity_fn_name or "cosine",
        prompts={name: prompt or "" for name, prompt in (model.prompts or {}).items()},
        default_prompt_name=model.default_prompt_name,
    )
    if modules.similarity not in _SIMILARITIES:
        raise file.refusal(f"the similarity_fn_name {quoted(modules.similarity)} is not supported")
    if model.default_prompt_name not in (None, *modules.prompts):
        raise file.refusal("default_prompt_name is not one of the prompts")
    if source.has_file(MODULES):
        _follow(File(source, MODULES), task, is_newer, modules)
    return modules


def _release(settings: dict[str, Any]) -> tuple[int, ...]:
    """Of the library that wrote the files."""
    versions = settings.get("__version__")
    version = versions.get("sentence_transformers") if isinstance(versions, dict) else ""
    return tuple(map(int, re.findall(r"\d{1,9}", str(version))[:2]))


def _follow(listing: File, task: str | None, is_newer: bool, modules: Modules) -> None:
    kind = Annotated[list[_Module], msgspec.Meta(min_length=1, max_length=_MAX_MODULES)]
    modules.normalizes = False
    value = "text"  # What the modules so far have made.
    for module in listing.convert(read_json(listing.source.file(MODULES)), kind):
        package, _, name = module.type.rpartition(".")
        name = name if package.startswith("sentence_transformers.") else module.type
        file = File(listing.source, f"{module.path}/config.json")
        match value, name:
            case "text", "Transformer" if not module.path:
                value = "output"
            case "output", "Pooling" if task in (None, "feature-extraction"):
                _read_pooling(file, modules)
                value = "vector"
            case "output", "LogitScore" if task in (None, "text-generation", "any-to-any"):
                modules.logit_score, value = file.parse(file.read(), LogitScore), "scores"
            case "vector", "Dense":
                dense = file.parse(file.read(), Dense, strict=is_newer)
                modules.layers[module.path] = dense
                if dense.module_output_name == "scores":
                    modules.num_scores, value = dense.out_features, "scores"
            case "vector", "LayerNorm":
                modules.layers[module.path] = file.parse(file.read(), LayerNorm)
            case "vector", "Dropout":  # Only training drops anything.
                pass
            case "vector", "Normalize":
                file.parse(file.read(optional=True), _Normalize, strict=is_newer)
                modules.normalizes, value = True, "unit vector"
            case _:
                raise listing.refusal(
                    f"the module {quoted(module.type)} is not supported there (supported: "
                    "Transformer, and then LogitScore, or else Pooling, any of Dense, LayerNorm "
                    "and Dropout, and Normalize)"
                )


def _read_pooling(file: File, modules: Modules) -> None:
    settings = file.read()
    sizes = ("embedding_dimension", "word_embedding_dimension")  # Only ever reported.
    pooling = file.parse(settings, _Pooling, (*sizes, *_MODE_OF_SWITCH))
    switched = [mode for switch, mode in _MODE_OF_SWITCH.items() if settings.get(switch)]
    modes = pooling.pooling_mode or switched or "mean"
    modules.pooling_modes = [modes] if isinstance(modes, str) else modes
    modules.pools_prompt = pooling.include_prompt
