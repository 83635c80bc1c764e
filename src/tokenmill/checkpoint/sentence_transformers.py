"""What the files of sentence-transformers say of the modules after a model, and of its texts."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from tokenmill.checkpoint.jsonfile import read_json
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.source import ModelSource
from tokenmill.exceptions import ModelLoadError

MODULES = "modules.json"

_Settings = TypeVar("_Settings")
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**22)]
_TokenId = Annotated[int, msgspec.Meta(ge=0)]
_Pooled = Literal["sentence_embedding"]

_MAX_MODULES = 16
# The older files have a switch for each mode.
_MODE_OF_SWITCH = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    path: str
    type: str


class _Pooling(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Transformer(msgspec.Struct):
    max_seq_length: Annotated[int, msgspec.Meta(ge=2)] | None = None
    do_lower_case: bool = False


class _Tokenizer(msgspec.Struct):
    model_max_length: Annotated[float, msgspec.Meta(ge=2)] | None = None


class _Model(msgspec.Struct):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: _Size | None = None


class Dense(msgspec.Struct, frozen=True):
    in_features: _Size
    out_features: _Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: _Pooled = "sentence_embedding"
    module_output_name: _Pooled | None = None


class LogitScore(msgspec.Struct, frozen=True):
    """The score is the first token's logit, less the second's."""

    true_token_id: _TokenId
    false_token_id: _TokenId | None = None


@dataclass
class Modules:
    """A model with none of the files has these defaults."""

    pooling_modes: list[str] = field(default_factory=list)
    dense: dict[str, Dense] = field(default_factory=dict)  # By folder, in order.
    normalizes: bool = True
    logit_score: LogitScore | None = None
    activation: str | None = None  # The class of torch that a cross-encoder's scores go through.
    truncate_dim: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True


def read_modules(source: ModelSource) -> Modules:
    text = _read(source, "sentence_bert_config.json", _Transformer)
    length: float | None = text.max_seq_length
    length = length or _read(source, "tokenizer_config.json", _Tokenizer).model_max_length
    model = _read(source, "config_sentence_transformers.json", _Model)
    modules = Modules(
        activation=model.activation_fn,
        truncate_dim=model.truncate_dim,
        max_length=None if length is None else int(min(length, 2**31)),
        lower_case=text.do_lower_case,
        prompts={name: prompt or "" for name, prompt in (model.prompts or {}).items()},
        default_prompt_name=model.default_prompt_name,
    )
    if model.default_prompt_name not in (None, *modules.prompts):
        raise _refusal(source, "config_sentence_transformers.json", "the default prompt is missing")
    if source.has_file(MODULES):
        kind = Annotated[list[_Module], msgspec.Meta(max_length=_MAX_MODULES)]
        _follow(source, _convert(source, MODULES, read_json(source.file(MODULES)), kind), modules)
    return modules


def _follow(source: ModelSource, listed: list[_Module], modules: Modules) -> None:
    modules.normalizes = False
    previous: str | None = None
    for module in listed:
        package, _, name = module.type.rpartition(".")
        name = name if package.startswith("sentence_transformers.") else module.type
        file = f"{module.path}/config.json"
        match previous, name:
            case None, "Transformer" if not module.path:
                pass
            case "Transformer", "Pooling":
                _read_pooling(source, file, modules)
            case "Transformer", "LogitScore":
                settings = read_json(source.file(file))
                modules.logit_score = _convert(source, file, settings, LogitScore)
            case "Pooling" | "Dense", "Dense":
                dense = _convert(source, file, read_json(source.file(file)), Dense)
                if dense.use_residual:
                    raise _refusal(source, file, "use_residual is not supported")
                modules.dense[module.path] = dense
            case "Pooling" | "Dense", "Normalize":
                modules.normalizes = True
            case _:
                raise _refusal(
                    source,
                    MODULES,
                    f"the module {quoted(module.type)} is not supported there (supported: "
                    "Transformer, and then LogitScore, or Pooling, Dense and Normalize)",
                )
        previous = name


def _read_pooling(source: ModelSource, file: str, modules: Modules) -> None:
    settings = read_json(source.file(file))
    pooling = _convert(source, file, settings, _Pooling)
    switched = [
        mode for key, mode in _MODE_OF_SWITCH.items() if settings.get(f"pooling_mode_{key}")
    ]
    modes = pooling.pooling_mode or switched or "mean"
    modules.pooling_modes = [modes] if isinstance(modes, str) else modes
    modules.pools_prompt = pooling.include_prompt


def _read(source: ModelSource, file: str, kind: type[_Settings]) -> _Settings:
    settings = read_json(source.file(file)) if source.has_file(file) else {}
    result: _Settings = _convert(source, file, settings, kind)
    return result


def _convert(source: ModelSource, file: str, settings: object, kind: Any) -> Any:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise _refusal(source, file, str(error)) from error


def _refusal(source: ModelSource, file: str, reason: str) -> ModelLoadError:
    return ModelLoadError(f"Cannot run {source.name}: in its {file}, {reason}.")
