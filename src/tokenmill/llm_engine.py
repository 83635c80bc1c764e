"""The import path that `LLMEngine` had in version 0.1."""

from tokenmill.api.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
