"""The settings of the first module, which say how texts become tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.sentence_transformers.files import File
from tokenmill.checkpoint.source import ModelSource

_Length = Annotated[int, msgspec.Meta(ge=2)]
_AnyLength = Annotated[float, msgspec.Meta(ge=2)]  # transformers writes 1e30 for "none".
_Side = Literal["left", "right"]
_Object = dict[str, Any]

# The first releases named the file after the family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# What each task takes from the model, and the name under which it passes that on.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
# These say where files come from, or how torch is to hold and run the weights.
_LOADING = {
    *("trust_remote_code", "cache_dir", "token", "revision", "subfolder", "local_files_only"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage"),
    *("use_safetensors", "safe_serialization", "add_pooling_layer", "use_cache", "use_fast"),
}
_TENSOR_LAYOUT = ("return_tensors", "logits_to_keep")
_SIZE_OPTIONS = ("padding", "truncation", "max_length", "return_tensors")
# Arguments of transformers' apply_chat_template. It hands any other to the template.
_UNSUPPORTED_CHAT_OPTIONS = ("tokenize", "return_dict", "tokenizer_kwargs", "processor_kwargs")


class _Transformer(msgspec.Struct):
    max_seq_length: _Length | None = None
    do_lower_case: bool = False
    transformer_task: str | None = None
    modality_config: dict[str, _Object] | None = None
    module_output_name: str | None = None
    processing_kwargs: _Object | None = None
    query_length: _Length | None = None
    document_length: _Length | None = None
    query_expansion: None = None
    tokenizer_name_or_path: None = None
    model_kwargs: _Object = {}
    processor_kwargs: _Object = {}
    config_kwargs: _Object = {}


class _Modality(msgspec.Struct):
    method: Literal["forward"]
    method_output_name: str
    format: Literal["flat", "structured", "auto"] = "auto"


class _Tokenizer(msgspec.Struct):
    model_max_length: _AnyLength | None = None
    truncation_side: _Side = "right"
    padding_side: _Side = "right"


class _Processing(msgspec.Struct):
    common: _Object = {}
    text: _Object = {}
    chat_template: _Object = {}


class _Tokenizing(msgspec.Struct):
    max_length: _Length | None = None
    truncation: bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] = (
        True
    )
    add_special_tokens: bool = True
    padding: bool | Literal["longest", "max_length", "do_not_pad"] = True
    pad_to_multiple_of: int | None = None
    padding_side: _Side | None = None
    return_attention_mask: Literal[True] = True


class _Rendering(msgspec.Struct):
    chat_template: str | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    restore_suffix: bool = True


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """How a model that was made from a chat model has each text written by its template."""

    content_format: str = "auto"  # "flat" is a string, and "structured" a list of parts.
    template: str | None = None  # Jinja text, or the name of one of the model's templates.
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    restores_suffix: bool = True  # A text that is cut still ends as the template does.
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    max_length: int | None = None
    max_length_by_role: Mapping[str, int] = field(default_factory=dict)  # "query", "document".
    lower_case: bool = False
    add_special_tokens: bool = True
    truncation_side: str = "right"
    pair_truncation: str = "longest_first"  # Or "only_first", or "only_second".
    chat: ChatSettings | None = None


def read_transformer(source: ModelSource) -> tuple[str | None, TextSettings]:
    """The module's task, if its file names one, and its settings."""
    names = [f"sentence_{family}_config.json" for family in _FAMILIES]
    file = File(source, next(filter(source.has_file, names), names[0]))
    settings = {_OLD_NAMES.get(key, key): value for key, value in file.read(optional=True).items()}
    module = file.parse(settings, _Transformer, ("unpad_inputs", "backend", "cache_dir"))
    file.parse(module.model_kwargs, msgspec.Struct, _LOADING, "model_kwargs.")
    file.parse(module.config_kwargs, msgspec.Struct, _LOADING, "config_kwargs.")
    tokenizer = _tokenizer_settings(file, module)
    harmless = ("image", "audio", "video")  # Requests have only text.
    processing = file.parse(
        module.processing_kwargs or {}, _Processing, harmless, "processing_kwargs."
    )
    chat = _chat_settings(file, module, processing.chat_template)
    options = processing.text | processing.common
    if chat:  # Here the library lets the more particular setting win.
        sizes = {k: v for k, v in processing.chat_template.items() if k in _SIZE_OPTIONS}
        options = processing.common | processing.text | sizes
    text = file.parse(options, _Tokenizing, _TENSOR_LAYOUT, "processing_kwargs.text.")
    always_pads = text.padding == "max_length" or text.pad_to_multiple_of
    if always_pads and (text.padding_side or tokenizer.padding_side) == "left":
        raise file.refusal("processing_kwargs pads every text on the left, which is not supported")

    cuts = text.truncation not in (False, "do_not_truncate")
    length = (text.max_length or tokenizer.model_max_length) if cuts else None
    by_role = {"query": module.query_length, "document": module.document_length}
    return module.transformer_task, TextSettings(
        max_length=None if length is None else int(min(length, 2**31)),
        max_length_by_role={
            role: most for role, most in by_role.items() if most and cuts and not text.max_length
        },
        lower_case=module.do_lower_case,
        add_special_tokens=text.add_special_tokens,
        truncation_side=tokenizer.truncation_side,
        pair_truncation=str(text.truncation)
        if text.truncation in ("only_first", "only_second")
        else "longest_first",
        chat=chat,
    )


def _tokenizer_settings(file: File, module: _Transformer) -> _Tokenizer:
    file.parse(module.processor_kwargs, _Tokenizer, _LOADING, "processor_kwargs.")
    own = File(file.source, "tokenizer_config.json")
    length = {"model_max_length": module.max_seq_length} if module.max_seq_length else {}
    merged = own.read(optional=True) | length | module.processor_kwargs
    settings: _Tokenizer = own.convert(merged, _Tokenizer)
    return settings


def _chat_settings(file: File, module: _Transformer, options: _Object) -> ChatSettings | None:
    message = _text_modalities(file, module).get("message")
    if message is None:
        return None
    for key in filter(options.__contains__, _UNSUPPORTED_CHAT_OPTIONS):
        raise file.refusal(f"the key 'processing_kwargs.chat_template.{key}' is not supported")
    rendering: _Rendering = file.convert(options, _Rendering)
    taken = (*_SIZE_OPTIONS, *_Rendering.__struct_fields__)
    return ChatSettings(
        content_format=message.format,
        template=rendering.chat_template,
        add_generation_prompt=rendering.add_generation_prompt,
        continue_final_message=rendering.continue_final_message,
        restores_suffix=rendering.restore_suffix,
        variables={key: value for key, value in options.items() if key not in taken},
    )


def _text_modalities(file: File, module: _Transformer) -> dict[str, _Modality]:
    task = module.transformer_task or "feature-extraction"
    if task not in _OUTPUTS:
        raise file.refusal(f"the transformer_task {quoted(task)} is not supported")
    if module.modality_config is None:
        return {}
    output, output_name = _OUTPUTS[task]
    if module.module_output_name != output_name:
        raise file.refusal(f"module_output_name must be {output_name!r} for the task {task}")
    modalities = {
        name: file.parse(settings, _Modality, within=f"modality_config.{name}.")
        for name, settings in module.modality_config.items()
        if name in ("text", "message")
    }
    if not modalities:
        raise file.refusal("modality_config has neither text nor message")
    if any(each.method_output_name != output for each in modalities.values()):
        raise file.refusal(f"method_output_name must be {output!r} for the task {task}")
    return modalities
