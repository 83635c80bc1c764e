"""vLLM's import path for the engine's options."""

from tokenmill.config import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
