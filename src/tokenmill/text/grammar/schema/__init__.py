"""JSON schemas as people and generators write them, put into the form that llguidance enforces."""
