"""Scheduling and request lifecycle. No I/O, thread or clock lives here."""
