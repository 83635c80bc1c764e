"""Sockets, bodies and keys: what every route needs, whatever its API."""
