"""Finds a model's files, on disk or on the Hugging Face Hub, and indexes its tensors."""
