"""Translates a GGUF file's settings and tensors into those of transformers.

A family is therefore written once, and runs the same forward pass from either kind of file.
"""
