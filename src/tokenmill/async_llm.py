"""The import path that `AsyncLLM` had in version 0.1."""

from tokenmill.api.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
