"""The engine's options, checked once. None always means the default."""

import dataclasses
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from tokenmill.config.adapters import named_adapter
from tokenmill.config.compilation import CompilationConfig as CompilationConfig
from tokenmill.config.compilation import CompilationMode as CompilationMode
from tokenmill.config.media import MediaArgs
from tokenmill.config.pooler import PoolerConfig as PoolerConfig
from tokenmill.config.unused import UnusedArgs
from tokenmill.exceptions import UnsupportedError
from tokenmill.utils import checks

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

DTYPES = {
    "auto": "auto",
    "half": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "float32": "float32",
}
QUANTIZATIONS = ("int8", "int4")
LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
SCHEDULING_POLICIES = ("fcfs", "priority")
RUNNERS = ("auto", "generate", "pooling")
CONVERSIONS = ("auto", "none", "embed", "classify")

_CONVERSION_OF_TASK = {
    "embed": "embed",
    "embedding": "embed",
    "classify": "classify",
    "score": "auto",
}
_MAX_DRAFT_TOKENS = 15
_DRAFT_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
_SPECULATIVE_KEYS = {"method", "model", "revision", "quantization", "max_model_len", *_DRAFT_COUNTS}
_JSON_OPTIONS = ("disable_any_whitespace", "disable_additional_properties")
_BACKEND_OPTIONS = ("backend", "disable_fallback")  # There is one backend.


@dataclass(repr=False, eq=False)
class EngineArgs(MediaArgs, UnusedArgs):
    """docs/reference/flags.md describes each option."""

    model: str
    _: dataclasses.KW_ONLY
    revision: str | None = None
    download_dir: str | None = None
    use_tqdm_on_load: bool = True
    hf_token: str | bool | None = dataclasses.field(default=None, repr=False)
    hf_overrides: dict[str, Any] | None = None
    hf_config_path: str | None = None  # A name or a folder whose config.json replaces the model's.
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None  # A template, or the path of one.
    served_model_name: str | list[str] | None = None

    runner: str | None = None
    convert: str = "auto"
    pooler_config: PoolerConfig | dict[str, Any] | None = None
    task: str | None = None  # The older name of `runner` and `convert`.
    override_pooler_config: PoolerConfig | dict[str, Any] | None = None  # And of `pooler_config`.

    enable_lora: bool | None = None
    lora_modules: list[str | dict[str, Any]] | None = None  # For a server: NAME=PATH, or as JSON.
    max_cpu_loras: int = 32  # How many stay loaded when no request uses them.

    dtype: str = "auto"
    quantization: str | None = None
    threads: int | None = None
    max_model_len: int | str | None = None  # None, "auto" and -1 take the most that fits.
    kv_cache_memory_bytes: int | str | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_dir: str | None = None  # A folder that keeps the prefix cache between runs.
    kv_cache_dir_bytes: int | str = 16 * 2**30
    pack_dir: str | None = None  # A folder that keeps packed weights between loads.
    pack_dir_bytes: int | str | None = None  # 0 keeps none, and None is 32 GiB.
    gpu_memory_utilization: float = 0.92  # A ceiling, as a share of the available memory.
    device_memory_utilization: float | None = None  # Another name for it.

    max_num_seqs: int = 128
    max_num_batched_tokens: int = 2048
    enable_prefix_caching: bool = True
    scheduling_policy: str = "priority"
    speculation: bool = True
    speculative_config: dict[str, Any] | None = None

    seed: int = 0
    generation_config: str = "auto"  # Or "vllm" for none, or a folder that holds one.
    override_generation_config: dict[str, Any] | None = None
    max_logprobs: int = 20  # -1 lifts the cap.
    max_request_bytes: int | str = 256 * 2**20  # For one request's tokens and logprobs.
    logprobs_mode: str = "raw_logprobs"
    structured_outputs_config: dict[str, Any] | None = None
    stream_interval: int = 1
    disable_log_stats: bool = False

    # Only `AsyncLLM` reads these.
    max_num_queued_reqs: int = 10_000  # Open requests beyond `max_num_seqs`.
    max_open_request_bytes: int | str | None = None  # For all of them. None follows the memory.
    enable_log_requests: bool = False
    disable_log_requests: bool | None = None  # The default since `enable_log_requests` came.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if getattr(self, field.name) is None and field.default is not dataclasses.MISSING:
                setattr(self, field.name, field.default)
        self._check_support()
        self._check_model()
        self._check_pooling()
        self._check_media()
        self.kv_cache_dir_bytes = checks.quantity("kv_cache_dir_bytes", self.kv_cache_dir_bytes, 1)
        self._check_packs()
        if self.kv_cache_dir is not None:
            self.kv_cache_dir = checks.text("kv_cache_dir", self.kv_cache_dir)
            if not self.enable_prefix_caching:
                checks.refuse("kv_cache_dir", "left out without prefix caching", self.kv_cache_dir)
        if (drafter := self.draft_model or self.head_model) is not None:
            checks.text("speculative_config's model", drafter)
        if self.draft_model is not None or self.wants_head:
            own = self.draft_settings
            checks.one_of(
                "speculative_config's quantization",
                own.get("quantization") or "int8",
                QUANTIZATIONS,
            )
            checks.integer("speculative_config's max_model_len", own.get("max_model_len") or 2, 2)
        checks.integer("max_cpu_loras", self.max_cpu_loras, 1)
        if self.named_adapters and not self.enable_lora:
            raise UnsupportedError(
                "lora_modules needs enable_lora=True, or --enable-lora.", parameter="lora_modules"
            )
        self._check_memory()
        self._check_behaviour()

    @staticmethod
    def add_cli_args(parser: "ArgumentParser") -> "ArgumentParser":
        """Adds a flag for each option. `LLM(**vars(args))` takes what they parse to."""
        from tokenmill.config.flags import add_engine_flags

        add_engine_flags(parser, positional_model=False)
        return parser

    @classmethod
    def from_cli_args(cls, args: "Namespace") -> Self:
        """Attributes of `args` that are no options, such as a script's own flags, are skipped."""
        from tokenmill.config.flags import engine_args_from

        return cls(**vars(engine_args_from(args)))

    @property
    def model_name(self) -> str:
        """The name that outputs and metrics report."""
        return self.model_names[0]

    @property
    def model_names(self) -> list[str]:
        """All the names that a server answers to."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else list(names)

    @property
    def max_draft_tokens(self) -> int:
        """The longest draft; 0 without speculation."""
        if not self.speculation:
            return 0
        return int(self.draft_settings.get("num_speculative_tokens") or _MAX_DRAFT_TOKENS)

    @property
    def draft_model(self) -> str | None:
        """The name of a smaller model that drafts too."""
        config = self.speculative_config or {}
        is_model = config.get("method") in (None, "draft_model") and not self._asks_for_ngrams()
        return config.get("model") if is_model and self.speculation else None

    @property
    def draft_settings(self) -> dict[str, Any]:
        """`speculative_config`, unless it is for a method that is ignored."""
        return (self.speculative_config or {}) if self._has_known_method() else {}

    @property
    def asks_for_head(self) -> bool:
        """vLLM also has a name for each family, such as qwen3_next_mtp, and treats all alike."""
        method = (self.speculative_config or {}).get("method")
        return self.speculation and isinstance(method, str) and method.split("_")[-1] == "mtp"

    @property
    def wants_head(self) -> bool:
        """A model's drafting head runs unless another source of drafts is named."""
        config = self.speculative_config or {}
        names_ngrams = self._asks_for_ngrams() and (config.get("method") or config.get("model"))
        return self.speculation and not (names_ngrams or self.draft_model)

    @property
    def head_model(self) -> str | None:
        """The name of a checkpoint that holds the head, if that is not the model's own."""
        name = (self.speculative_config or {}).get("model")
        return name if self.asks_for_head and name != self.model else None

    @property
    def min_draft_match(self) -> int:
        """How many of the latest tokens must occur earlier in the text for a draft to be made."""
        config = self.speculative_config or {}
        return int(config.get("prompt_lookup_min") or min(3, config.get("prompt_lookup_max") or 3))

    @property
    def max_new_tokens(self) -> int | None:
        """A cap on every request's output."""
        return (self.override_generation_config or {}).get("max_new_tokens")

    @property
    def json_options(self) -> dict[str, Any]:
        """The fields of `StructuredOutputsParams` that are turned on for every request."""
        config = self.structured_outputs_config or {}
        return {name: True for name in _JSON_OPTIONS if config.get(name)}

    def ignored_options(self) -> list[str]:
        """The options that were given and have no effect."""
        names = super().ignored_options()
        if self.speculative_config and not self.speculation:
            names.append("speculative_config (speculation is off)")
        elif not self._has_known_method():
            names.append("speculative_config (it takes ngram, mtp, or draft_model with a model)")
        else:
            unknown = self.draft_settings.keys() - _SPECULATIVE_KEYS
            if self.draft_settings.get("revision") and not (self.draft_model or self.head_model):
                unknown.add("revision")
            names += sorted(f"speculative_config.{key}" for key in unknown)
        config = self.structured_outputs_config or {}
        names += [f"structured_outputs_config.{key}" for key in _BACKEND_OPTIONS if config.get(key)]
        return names

    def unapplied_options(self) -> list[str]:
        """Options that would change vLLM's answers, and that loading a model refuses."""
        return [
            f"structured_outputs_config.{key}"
            for key, value in (self.structured_outputs_config or {}).items()
            if value and key not in (*_JSON_OPTIONS, *_BACKEND_OPTIONS)
        ]

    def _has_known_method(self) -> bool:
        return bool(self._asks_for_ngrams() or self.draft_model or self.asks_for_head)

    def _asks_for_ngrams(self) -> bool:
        config = self.speculative_config or {}
        name = config.get("method") or config.get("model") or "ngram"
        return name in ("ngram", "[ngram]", "ngram_gpu")

    def _check_support(self) -> None:
        self._refuse_unsupported()
        if self.quantization not in (None, "gguf", *QUANTIZATIONS):
            raise UnsupportedError(
                f"quantization={self.quantization!r} is not supported. Use "
                f"{' or '.join(QUANTIZATIONS)}, which are made at load from an unquantised "
                "model, or name a GGUF file.",
                parameter="quantization",
            )

    def _check_packs(self) -> None:
        if self.pack_dir is not None:
            checks.text("pack_dir", self.pack_dir)
        name, given = "pack_dir_bytes", self.pack_dir_bytes
        if given is None:
            name = "TOKENMILL_PACK_DIR_BYTES"
            given = os.getenv(name) or None
        self.pack_dir_bytes = None if given is None else checks.quantity(name, given, 0)

    def _check_model(self) -> None:
        paths = ("model", "tokenizer", "hf_config_path", "download_dir", "chat_template")
        for name in (*paths, "generation_config", "kv_cache_dir", "pack_dir"):
            if isinstance(path := getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(path))
        if not checks.text("model", self.model):
            checks.refuse("model", "a Hugging Face name, a folder or a GGUF file", self.model)
        self.dtype = DTYPES[checks.one_of("dtype", str(self.dtype).removeprefix("torch."), DTYPES)]
        for name in (
            "hf_overrides",
            "override_generation_config",
            "speculative_config",
            "structured_outputs_config",
        ):
            if not isinstance(value := getattr(self, name), dict | None):
                checks.refuse(name, "a dict", value)

    @property
    def named_adapters(self) -> list[tuple[str, str]]:
        """The name and the path of each of `lora_modules`."""
        return [
            named_adapter(each) for each in checks.items("lora_modules", self.lora_modules or ())
        ]

    def _check_pooling(self) -> None:
        self.runner, self.task = self.runner or "auto", self.task or "auto"
        checks.one_of("runner", self.runner, RUNNERS)
        checks.one_of("convert", self.convert, CONVERSIONS)
        if checks.one_of("task", self.task, ("auto", "generate", *_CONVERSION_OF_TASK)) != "auto":
            runner = "generate" if self.task == "generate" else "pooling"
            if self.runner not in ("auto", runner):
                checks.refuse("task", f"left out beside runner={self.runner!r}", self.task)
            self.runner = runner
            conversion = _CONVERSION_OF_TASK.get(self.task, "auto")
            if self.convert == "auto":
                self.convert = conversion
            elif conversion != "auto" and self.convert not in ("none", conversion):
                checks.refuse("task", f"left out beside convert={self.convert!r}", self.task)
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            checks.refuse("convert", "left out for a model that generates", self.convert)
        if given := self.pooler_config or self.override_pooler_config:
            self.pooler_config = PoolerConfig.of(given)
        if (older := self.override_pooler_config) and PoolerConfig.of(older) != self.pooler_config:
            checks.refuse("override_pooler_config", "left out beside pooler_config", older)

    def _check_memory(self) -> None:
        if self.max_model_len in ("auto", -1, "-1"):
            self.max_model_len = None
        if self.max_model_len is not None:
            self.max_model_len = checks.quantity("max_model_len", self.max_model_len, 2)
        for name in ("kv_cache_memory_bytes", "max_open_request_bytes"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, checks.quantity(name, value, 1))
        if self.device_memory_utilization is not None:
            self.gpu_memory_utilization = self.device_memory_utilization
        self.gpu_memory_utilization = checks.number(
            "gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, low_open=True
        )
        self.max_request_bytes = checks.quantity("max_request_bytes", self.max_request_bytes, 1)
        self.max_num_batched_tokens = checks.quantity(
            "max_num_batched_tokens", self.max_num_batched_tokens, 1
        )
        for name in ("threads", "num_gpu_blocks_override", "max_num_seqs", "stream_interval"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, value, 1, 2**31 - 1))

    def _check_behaviour(self) -> None:
        for name in (
            "skip_tokenizer_init",
            "use_tqdm_on_load",
            "enable_prefix_caching",
            "speculation",
        ):
            checks.flag(name, getattr(self, name))
        checks.one_of("scheduling_policy", self.scheduling_policy, SCHEDULING_POLICIES)
        checks.one_of("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        self.seed = checks.integer("seed", self.seed)
        self.max_num_queued_reqs = checks.integer(
            "max_num_queued_reqs", self.max_num_queued_reqs, 0
        )
        self.max_logprobs = checks.integer("max_logprobs", self.max_logprobs, -1)
        for name in _DRAFT_COUNTS:
            if (value := (self.speculative_config or {}).get(name)) is not None:
                checks.integer(name, value, 1, 64)


class AsyncEngineArgs(EngineArgs):
    """The same options, under the name that vLLM has for `AsyncLLM`'s."""
