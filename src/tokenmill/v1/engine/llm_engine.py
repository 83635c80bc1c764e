"""vLLM's import path for `LLMEngine`."""

from tokenmill.api.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
