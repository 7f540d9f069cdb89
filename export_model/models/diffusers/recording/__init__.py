"""Exporting any pipeline's components from a recording of their calls."""
