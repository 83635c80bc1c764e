"""How a pooling model reads texts and pairs, and how pairs are scored."""
