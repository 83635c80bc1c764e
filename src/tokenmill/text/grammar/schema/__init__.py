"""JSON schemas, enforced exactly.

`nodes` reads a schema, `shapes` works out what each value may be, and `rules` writes that as a
grammar. The grammar allows every valid value. Where it allows more, `watch` follows the text and
asks `validator` about each value as it closes.
"""
