"""Whether a saved graph gives the source model's outputs, and where it first goes wrong."""
