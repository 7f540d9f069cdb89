"""Whether a saved graph gives the source model's outputs, and at which shapes and values."""
