"""Quantization backends: each one's candidates, their nodes and their cost."""
