"""What `LLM` and `AsyncLLM` put around the engine: checked requests in, outputs back."""
