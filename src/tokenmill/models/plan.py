"""Version 0.1's names for what is now in `builder.py`."""

from tokenmill.models.builder import Builder as Plan
from tokenmill.models.builder import columns

__all__ = ["Plan", "columns"]
