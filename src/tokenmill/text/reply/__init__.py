"""A model's reply, parsed as it streams."""
