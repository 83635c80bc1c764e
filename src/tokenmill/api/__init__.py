"""`LLM`, `AsyncLLM` and what they put around the engine: checked requests in, outputs back."""
