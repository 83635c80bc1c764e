"""The files of sentence-transformers. Each key is followed, changes nothing, or is refused."""

from tokenmill.checkpoint.sentence_transformers.modules import MODULES

__all__ = ["MODULES"]
