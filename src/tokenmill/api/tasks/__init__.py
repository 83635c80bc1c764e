"""A `Task` for each kind of work: what it asks of the engine, and how its outputs are made."""
