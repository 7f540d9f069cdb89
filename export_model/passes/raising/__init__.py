"""Passes that recognize a decomposed layer, and put one op in its place."""
