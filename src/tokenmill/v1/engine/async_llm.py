"""vLLM's import path for `AsyncLLM`."""

from tokenmill.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
