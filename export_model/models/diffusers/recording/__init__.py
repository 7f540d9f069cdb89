"""Exporting the components that have no family, from a recording of the pipeline's calls."""
