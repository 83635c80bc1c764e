"""Helpers that belong to no one layer."""
