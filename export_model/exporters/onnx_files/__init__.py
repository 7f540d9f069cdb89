"""Deciding what to believe of an ONNX file from another exporter, and of our shapes for it."""
