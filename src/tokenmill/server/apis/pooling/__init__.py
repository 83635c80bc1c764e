"""vLLM's routes for models that answer with numbers: embeddings, classes and scores."""
