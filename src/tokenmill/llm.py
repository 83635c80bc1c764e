"""The import path that `LLM` had in version 0.1."""

from tokenmill.api.llm import LLM

__all__ = ["LLM"]
