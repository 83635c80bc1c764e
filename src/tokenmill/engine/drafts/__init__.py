"""Speculative decoding: guesses at the tokens that come next."""
