from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    max_model_len: int
    shrink_context: bool = False  # Lower max_model_len to what fits, instead of failing.
    max_rows: int = 2048
    max_num_seqs: int = 128
    threads: int | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_memory_bytes: int | None = None
    num_blocks: int | None = None  # Wins over kv_cache_memory_bytes.
    memory_share: float = 0.92  # A ceiling on weights plus cache, as a share of available memory.
