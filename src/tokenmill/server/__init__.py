"""The HTTP server. A wire request becomes one job, whose deltas become the wire reply."""
