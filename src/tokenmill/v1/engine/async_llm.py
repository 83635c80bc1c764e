"""vLLM's import path for `AsyncLLM`."""

from tokenmill.api.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
