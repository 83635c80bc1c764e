"""Model families: from a config.json and a checkpoint to a program of ops."""

from tokenmill.models.model import Model, open_model

__all__ = ["Model", "open_model"]
