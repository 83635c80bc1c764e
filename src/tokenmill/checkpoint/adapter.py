"""A LoRA adapter in PEFT's files."""

import hashlib
import math
import re
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from tokenmill.checkpoint import layout
from tokenmill.checkpoint.jsonfile import read_json_object
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.safetensors import read_header
from tokenmill.checkpoint.source import ModelSource
from tokenmill.checkpoint.stored import StoredTensor
from tokenmill.checkpoint.tensors import Vector
from tokenmill.exceptions import ModelLoadError

MAX_RANK = 512
WEIGHTS = "adapter_model.safetensors"
_REASON = "which an adapter needs"

_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h)\.(\d+\..+)")
_TOWER = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector)\.")
_PLAIN_PATTERN = re.compile(r"\^?[\w.\\]{1,200}")
# With any of these set, an adapter is more than a sum of low rank.
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "modules_to_save", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "use_qalora", "arrow_config"),
    "use_bdlora",
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Others also change its weights.

_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class _Settings(msgspec.Struct):
    peft_type: str = "LORA"
    r: int = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    bias: str = "none"
    init_lora_weights: Any = True


class Change(NamedTuple):
    """A matrix gains up @ down."""

    down: Vector
    up: Vector


def place_of(module: str) -> str:
    """A module's name from its layer's number on, which no prefix of a checkpoint changes."""
    return found[1] if (found := _IN_LAYER.search(module)) else module


def read_adapter(source: ModelSource) -> tuple[dict[str, Change], str]:
    """The changes, by `place_of` the matrix, and their digest."""
    settings = _read_settings(source)
    halves: dict[str, dict[str, StoredTensor]] = {}
    for tensor in read_header(source.file(WEIGHTS, _REASON)):
        if _TOWER.search(tensor.name):  # No text passes through it.
            continue
        if not (named := _TENSOR.fullmatch(tensor.name)):
            raise _refusal(source, f"its tensor {quoted(tensor.name)} is not supported")
        module = named["module"].removeprefix("base_model.model.")
        halves.setdefault(module, {})[named["half"]] = tensor
    if not halves:
        raise _refusal(source, "it changes no layer of a text model")

    changes: dict[str, Change] = {}
    digest = hashlib.sha256()
    for module, pair in sorted(halves.items()):
        rank = _for_module(source, settings.rank_pattern, module, settings.r)
        if not 1 <= rank <= MAX_RANK:
            raise _refusal(source, f"its rank is {rank}, and the limit is {MAX_RANK}")
        shapes = [pair[half].shape if half in pair else () for half in "AB"]
        if list(map(len, shapes)) != [2, 2] or (shapes[0][0], shapes[1][1]) != (rank, rank):
            raise _refusal(source, f"{quoted(module)} lacks a lora_A and a lora_B of rank {rank}")
        alpha = _for_module(source, settings.alpha_pattern, module, settings.lora_alpha)
        down, up = (pair[half].floats().reshape(pair[half].shape) for half in "AB")
        up = up * np.float32(alpha / (math.sqrt(rank) if settings.use_rslora else rank))
        if changes.setdefault(place_of(module), change := Change(down, up)) is not change:
            raise _refusal(source, f"it has {quoted(place_of(module))} twice")
        digest.update(ascii((place_of(module), shapes)).encode() + down.tobytes() + up.tobytes())
    source.check_unchanged()
    return changes, digest.hexdigest()


def _read_settings(source: ModelSource) -> _Settings:
    config = read_json_object(source.file(layout.ADAPTER_CONFIG, _REASON))
    try:
        settings = msgspec.convert(config, _Settings)
    except msgspec.ValidationError as error:
        raise _refusal(source, f"in its {layout.ADAPTER_CONFIG}, {error}") from error
    is_refused = {name: bool(config.get(name)) for name in _UNSUPPORTED} | {
        "peft_type": settings.peft_type != "LORA",
        "bias": settings.bias != "none",
        "init_lora_weights": settings.init_lora_weights not in _KEEP_THE_BASE,
    }
    for name in filter(is_refused.get, is_refused):
        raise _refusal(source, f"{name} = {quoted(config[name])} is not supported")
    return settings


def _for_module(
    source: ModelSource, patterns: dict[str, Any] | None, module: str, usual: Any
) -> Any:
    """PEFT takes the first pattern that matches an end of the name."""
    for pattern, value in (patterns or {}).items():
        # One `.*` is the only repetition, so that no pattern can take long.
        try:
            if not _PLAIN_PATTERN.fullmatch(pattern.replace(".*", "", 1)):
                raise re.error("it is more than a name with one .* in it")
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise _refusal(
                source, f"the pattern {quoted(pattern)} is not supported: {error}"
            ) from None
    return usual


def _refusal(source: ModelSource, reason: str) -> ModelLoadError:
    return ModelLoadError(f"Cannot use the adapter {source.name}: {reason}.")
