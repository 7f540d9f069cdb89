"""Running an exported diffusers pipeline."""
