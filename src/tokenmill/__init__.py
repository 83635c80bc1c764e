"""A fast LLM inference and serving engine for CPUs, with the interface of vLLM."""
