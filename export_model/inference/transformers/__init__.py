"""Running an exported transformers model."""
