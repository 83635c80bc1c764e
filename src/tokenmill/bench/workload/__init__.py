"""What to ask a model, and when."""
