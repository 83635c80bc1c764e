"""vLLM's import path for `LLM`."""

from tokenmill.api.llm import LLM

__all__ = ["LLM"]
