"""Structured output: schemas and grammars to token masks."""
