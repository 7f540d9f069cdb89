"""The names of the tensors that a vision-language model's vision graph takes and gives."""

PIXELS, GRID = "pixel_values", "image_grid_thw"
FEATURES, DEEPSTACK = "image_features", "deepstack_features"
"""The outputs: [tokens, width], and [tokens, layers, width] if a model has those."""
CAUSAL_TYPE_KEY = "causal_token_type"
"""The key in an export's config.json for the type of a token that sees only earlier ones."""
