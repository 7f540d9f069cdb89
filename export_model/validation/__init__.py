"""Whether a saved graph gives the original's outputs, and where it first goes wrong."""
