"""Passes for onnxruntime's CoreML provider."""
