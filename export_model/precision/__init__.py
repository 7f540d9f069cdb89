"""Lowering a graph's precision: `mixed/` to a smaller float type, `quantization/` to integers."""
