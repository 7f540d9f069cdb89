"""Passes for onnxruntime's CUDA provider."""
