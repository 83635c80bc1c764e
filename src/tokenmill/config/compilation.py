"""What scripts pass as `compilation_config`. It is ignored, since no model is compiled here."""

import enum
import types


class CompilationConfig(types.SimpleNamespace):
    """Takes any of vLLM's fields."""


class CompilationMode(enum.IntEnum):
    NONE = 0
    STOCK_TORCH_COMPILE = 1
    DYNAMO_TRACE_ONCE = 2
    VLLM_COMPILE = 3
