"""Requests to a pooling model: texts and pairs in, vectors and scores out."""
