"""vLLM's import path for `AsyncLLM`, under its earlier name."""

from tokenmill.api.async_llm import AsyncLLM

AsyncLLMEngine = AsyncLLM
