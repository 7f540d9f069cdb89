"""Using an export: loading it, choosing its provider, and timing it."""
