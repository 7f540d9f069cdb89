"""Passes that recognize a written-out layer, and put one op in its place."""
