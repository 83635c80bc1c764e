"""GGUF, llama.cpp's format: a model's settings, tokenizer and weights in one file."""
