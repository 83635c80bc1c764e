"""The files of sentence-transformers. Each key is followed, changes nothing, or is refused."""
