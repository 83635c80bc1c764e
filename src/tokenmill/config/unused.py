"""The options of vLLM's engine that tokenmill ignores or refuses."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tokenmill.exceptions import UnsupportedError

_USED_INSTEAD = {
    "kv_cache_dtype": " (the KV cache is int16 with scales)",
    "block_size": " (a block has 16 tokens)",
}


@dataclass(kw_only=True)
class IgnoredArgs:
    """Options of vLLM that have no meaning here. Those that are given are named in one log line."""

    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    data_parallel_size: int | None = None
    distributed_executor_backend: Any = None
    enable_expert_parallel: bool | None = None
    enforce_eager: bool | None = None
    compilation_config: Any = None
    optimization_level: Any = None
    cudagraph_capture_sizes: Any = None
    max_seq_len_to_capture: int | None = None
    attention_backend: Any = None
    async_scheduling: bool | None = None
    disable_custom_all_reduce: bool | None = None
    cpu_offload_gb: float | None = None
    swap_space: float | None = None
    device: Any = None
    limit_mm_per_prompt: Any = None
    max_lora_rank: int | None = None
    guided_decoding_backend: str | None = None
    tokenizer_mode: str | None = None
    trust_remote_code: bool | None = None  # Code from a model's repository is never run.
    kv_cache_dtype: str | None = None
    block_size: int | None = None
    enable_chunked_prefill: bool | None = None  # Always on: it cannot change an answer.


@dataclass(kw_only=True)
class RefusedArgs:
    """Options of vLLM that would change the answers. Only their neutral values are accepted."""

    enable_lora: bool | None = None
    lora_modules: Any = None
    kv_transfer_config: Any = None
    logits_processors: Any = None
    runner: str | None = None
    task: str | None = None
    load_format: str | None = None
    nnodes: int | None = None


_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "load_format": ("auto", "safetensors"),
    "nnodes": (1,),
}


@dataclass(kw_only=True)
class UnusedArgs(IgnoredArgs, RefusedArgs):
    def ignored_options(self) -> list[str]:
        """The options that were given and have no effect."""
        return [
            field.name + _USED_INSTEAD.get(field.name, "")
            for field in dataclasses.fields(IgnoredArgs)
            if getattr(self, field.name) is not None
        ]

    def _refuse_unsupported(self) -> None:
        for field in dataclasses.fields(RefusedArgs):
            value = getattr(self, field.name)
            if value and value not in _NEUTRAL_VALUES.get(field.name, ()):
                raise UnsupportedError(
                    f"{field.name}={value!r} is not supported.", parameter=field.name, value=value
                )
