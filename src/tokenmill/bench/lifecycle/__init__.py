"""Tells from outside whether a server gives each request its own answer, the same answer, and
leaves nothing behind."""
