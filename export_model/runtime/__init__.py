"""Using an export: the loaded model, and timing it."""
